"""One comparison, written as each tool and public data set would write it. The texts are our own."""

import json


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def system(text):
    return {"role": "system", "content": text}


def _vote(side):
    return {"result": [{"type": "pairwise", "value": {"selected": side}}]}


def written(prompt, a, b, won):
    """Yield each layout's name, its rows, and the prompt that they stand for. `won` is 0 for `a`, and 1 for `b`."""
    good, bad = (b, a) if won else (a, b)
    marks, places, sign = ([1.5, 4.0], [2, 1], 1) if won else ([4.0, 1.5], [1, 2], -1)
    asked, both, rated = [user(prompt)], {"prompt": prompt, "responses": [a, b]}, list(zip((a, b), marks, strict=True))
    samples, from_zero = {"query": prompt, "sample0": a, "sample1": b}, {"response_0": a, "response_1": b}
    plain = [
        ("pairs", {"prompt": prompt, "chosen": good, "rejected": bad}),
        ("pairs", {"instruction": prompt, "chosen_response": good, "rejected_response": bad, "chosen_rating": 5}),
        ("ms-swift", {"query": prompt, "response": good, "rejected_response": bad}),
        ("Stack Exchange pairs", {"qid": 7, "question": prompt, "response_j": good, "response_k": bad}),
        ("one rated response a row", *({"prompt": prompt, "response": r, "rating": m} for r, m in rated)),
        ("HelpSteer", *({"prompt": prompt, "response": r, "helpfulness": m, "verbosity": -m} for r, m in rated)),
        (
            "UltraFeedback",
            {
                "instruction": prompt,
                "completions": [{"response": r, "overall_score": m, "fine-grained_score": -m} for r, m in rated],
            },
        ),
        ("Stack Exchange answers", {"question": prompt, "answers": [{"text": r, "pm_score": m} for r, m in rated]}),
        ("Nectar", {"prompt": prompt, "answers": [{"answer": a, "rank": places[0]}, {"answer": b, "rank": places[1]}]}),
        ("lm-human-preferences", samples | {"best": won}),
        ("best of k", both | {"best": won}),
        ("numbered samples with ratings", samples | {"ratings": marks}),
        ("responses with ratings", {"instruction": prompt, "generations": [a, b], "ratings": marks}),
        ("responses with ratings", {"prompt": prompt, "responses": [{"text": r, "score": m} for r, m in rated]}),
        ("numbered samples with ranks", samples | {"ranks": places}),
        ("responses with ranks", both | {"ranks": places}),
        ("numbered samples with a ranking", samples | {"ranking": [won, 1 - won]}),
        ("responses with a ranking", both | {"ranking": [won, 1 - won]}),
        (
            "Label Studio",
            {"data": {"prompt": prompt, "answer1": a, "answer2": b}, "annotations": [_vote(("left", "right")[won])]},
        ),
        ("PKU-SafeRLHF", {"prompt": prompt, **from_zero, "better_response_id": won, "safer_response_id": 1 - won}),
        ("PKU-SafeRLHF, by safety", {"prompt": prompt, **from_zero, "safer_response_id": won}),
        ("SHP", {"history": prompt, "human_ref_A": a, "human_ref_B": b, "labels": 1 - won}),
        ("two responses and a winner", {"Prompt": prompt, "Response A": a, "Response B": b, "Winner": "AB"[won]}),
        ("two responses and a winner", {"prompt": prompt, **from_zero, "winner": f"response_{won}"}),
        ("HelpSteer2 preferences", {"prompt": prompt, "response_1": a, "response_2": b, "preference_strength": sign}),
        (
            "Chatbot Arena 55k",
            {
                **{
                    name: json.dumps([text])
                    for name, text in {"prompt": prompt, "response_a": a, "response_b": b}.items()
                },
                **{"winner_model_a": 1 - won, "winner_model_b": won, "winner_tie": 0},
            },
        ),
        (
            "WebGPT",
            {
                "question": {"id": "x", "full_text": prompt},
                "answer_0": a,
                "score_0": -sign,
                "answer_1": b,
                "score_1": sign,
            },
        ),
        ("two rated responses", {"prompt": prompt, "text_a": a, "text_b": b, "score_a": marks[0], "score_b": marks[1]}),
    ]
    chosen, rejected = [*asked, assistant(good)], [*asked, assistant(bad)]
    chat = [
        ("pairs", {"prompt": asked, "chosen": chosen[1:], "rejected": rejected[1:]}),
        ("pairs", {"prompt": prompt, "chosen": chosen, "rejected": rejected, "messages": chosen}),
        ("pairs", {"messages": chosen, "chosen": good, "rejected": bad}),
        ("pairs", {"input": {"messages": asked}, "preferred_output": chosen[1:], "non_preferred_output": rejected[1:]}),
        ("ms-swift", {"messages": chosen, "rejected_response": bad}),
        ("ms-swift", {"messages": chosen, "rejected_messages": rejected}),
        ("HelpSteer3", {"context": asked, "response1": a, "response2": b, "overall_preference": 3 * sign}),
        (
            "Chatbot Arena",
            {
                "conversation_a": [*asked, assistant(a)],
                "conversation_b": [*asked, assistant(b)],
                "winner": ("model_a", "model_b")[won],
            },
        ),
    ]
    yield from ((name, rows, prompt) for name, *rows in plain)
    yield from ((name, rows, asked) for name, *rows in chat)

    pair, transcript = {"chosen": good, "rejected": bad}, f"\n\nHuman: {prompt}\n\nAssistant:"
    yield "pairs", [{"system": "Be kind.", "question": prompt, **pair}], [system("Be kind."), *asked]
    history = {"instruction": prompt, "input": "now", "history": [["Hi", "Hello"]]}
    yield "pairs", [history | pair], [user("Hi"), assistant("Hello"), user(f"{prompt}\nnow")]
    yield "pairs", [{"instruction": "Read.", "context": prompt, **pair}], f"Read.\n{prompt}"
    yield "Human and Assistant transcripts (hh-rlhf)", [{k: transcript + text for k, text in pair.items()}], transcript
    summaries = {"info": {"title": "Help!", "post": prompt}, "summaries": [{"text": a}, {"text": b}], "choice": won}
    yield "summarize_from_feedback", [summaries], f"Help!\n{prompt}"
