import pytest

from trimtab.config.core import Generation
from trimtab.models.policy_files import base_policy
from trimtab.sampling.sampler import sample
from trimtab.training.randomness import generator


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("stop", [("d w", "e s", "y a"), ("od", "as"), ("he f", "ic", "er")])
def test_a_response_ends_where_its_text_first_holds_a_stop_string(models, stop, static):
    def sampled(**settings):
        policy = base_policy(models(), "{prompt}", Generation(max_new_tokens=40, batch_size=400, **settings), "fp32")
        return sample(policy, [policy.codec.prompt("we")] * 400, generator(0))

    whole, stopped = sampled(), sampled(stop=stop, static=static)
    assert 0 < stopped.finished.sum() < 400
    for text, cut, finished in zip(whole.texts, stopped.texts, stopped.finished.tolist(), strict=True):
        ends = [text.index(each) + len(each) for each in stop if each in text]
        assert (cut, finished) == (text[: min(ends, default=None)], bool(ends))
