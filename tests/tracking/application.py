"""An application that calls a chat model through OpenAI's client, under MLflow's autologging."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import mlflow
import openai


class Application:
    """Its server answers with whatever it is told to."""

    def __init__(self, url):
        self.client = openai.OpenAI(base_url=url, api_key="none", max_retries=0)

    def chat(self, messages, answer, finish="stop", **options):
        messages = [user(messages)] if isinstance(messages, str) else messages
        message = assistant(answer) if isinstance(answer, str) else answer
        told = json.dumps({"message": message, "finish_reason": finish})
        reply = self.client.chat.completions.create(model=told, messages=messages, **options)
        return list(reply) if options.get("stream") else reply.choices[0].message

    def traced(self, *arguments, **options):
        self.chat(*arguments, **options)
        return last_trace()


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def last_trace():
    mlflow.flush_trace_async_logging()
    return mlflow.get_last_active_trace_id()


class _Model(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        choice, common = json.loads(body["model"]) | {"index": 0}, {"id": "1", "created": 0, "model": "m"}
        self.send_response(500 if choice["finish_reason"] == "error" else 200)
        self.send_header("Content-Type", "text/event-stream" if body.get("stream") else "application/json")
        self.end_headers()
        if self.path.endswith("/responses"):
            text = {"type": "output_text", "text": choice["message"]["content"], "annotations": []}
            item = {"type": "message", "id": "1", "role": "assistant", "status": "completed", "content": [text]}
            self.wfile.write(json.dumps(common | {"object": "response", "output": [item]}).encode())
        elif body.get("stream"):
            for letter in choice["message"]["content"]:
                chunk = {"object": "chat.completion.chunk", "choices": [{"index": 0, "delta": {"content": letter}}]}
                self.wfile.write(f"data: {json.dumps(common | chunk)}\n\n".encode())
        else:
            self.wfile.write(json.dumps(common | {"object": "chat.completion", "choices": [choice]}).encode())

    def log_message(self, *_):
        pass


@contextmanager
def application(tracking_uri, experiment):
    with ThreadingHTTPServer(("127.0.0.1", 0), _Model) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        mlflow.set_tracking_uri(tracking_uri)
        mlflow.tracing.set_destination(mlflow.entities.MlflowExperimentLocation(mlflow.create_experiment(experiment)))
        mlflow.openai.autolog()
        try:
            yield Application(f"http://127.0.0.1:{server.server_port}/v1")
        finally:
            mlflow.openai.autolog(disable=True)
            mlflow.tracing.reset()
            mlflow.set_tracking_uri(None)
            server.shutdown()
