"""`forerun eval --questions`, with a model whose replies are scripted."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
from helpers import Heard, tiny_model

from forerun import workflow
from forerun.cli.results import describe_score
from forerun.data import Tokenizer
from forerun.inference.language_model import LanguageModel, Reply


@pytest.fixture
def script(tmp_path, monkeypatch):
    """Give the model a function from a prompt's text and the sampling settings to a reply. Returns the prompts."""

    def install(reply, is_chat=False):
        def replies(self, prompts, sampling, samples=1):
            for text in map(self.tokenizer.decode, prompts):
                seen.append(text)
                yield [Reply(reply(text, sampling), [], "stop") for _ in range(samples)]

        seen = []
        model = LanguageModel(tiny_model(), Tokenizer.train(["text"], 300))
        model = replace(model, tokenizer=model.tokenizer.with_chat_template()) if is_chat else model
        monkeypatch.setattr(LanguageModel, "replies", replies)
        monkeypatch.setattr("forerun.workflow.models._open", lambda *_: model)
        return seen

    monkeypatch.chdir(tmp_path)
    return install


def write(*records):
    Path("asked.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return "asked.jsonl"


def test_the_vote_takes_the_commonest_answer_and_a_thinker_is_asked_both_ways(script):
    sampled = iter(["7", "<think>", "<think>", "<think>", "9", "9.0", "1", "2", "2", "8", "8", "8"])

    def reply(prompt, sampling):
        if sampling.temperature:
            return next(sampled)
        return "0" if "</think>" in prompt else "<think>\nhm\n</think>\n9"

    script(reply)
    score = workflow.ask("model", write({"question": "a", "answer": 9}, {"question": "b", "answer": 8}), samples=6)
    assert score["accuracy"] == {"direct": 0, "step_by_step": 0.5, "majority_vote": 1}


@pytest.mark.parametrize("is_chat", [False, True])
def test_the_system_message_context_and_options_reach_the_model(script, is_chat):
    prompts = script(lambda *_: " B. Tin", is_chat)
    record = {"system": "Be brief.", "question": "Which?", "context": "Tin shines.", "choices": ["Oak", "Tin"]}
    score = workflow.ask(
        "model", write(record | {"answer": 1}, {"question": "1+1?", "answer": 2}), samples=0, step_by_step=True
    )
    assert "Be brief." in prompts[0]
    assert "Which?\n\nTin shines.\nA. Oak\nB. Tin" in prompts[0]
    assert score["accuracy"] == {"direct": 0.5, "step_by_step": 0.5}
    assert describe_score(score).endswith("Graded by choice (1), math (1)")


def test_a_question_that_exceeds_the_context_is_reported(script):
    script(lambda *_: "1")
    heard = Heard()
    workflow.ask("model", write({"question": "long " * 2000, "answer": 1}), samples=0, listener=heard)
    assert "1 of 1 questions are longer than the model's context" in heard.text


def test_a_function_gives_a_mean_score_without_its_nones(script):
    script(lambda *_: "a reply")
    Path("points.py").write_text("def points(completions, points, **kwargs):\n    return points\n")
    file = write(*({"prompt": "Say something.", "points": points} for points in (4, None, -1)))
    score = workflow.ask("model", file, grader="points.py:points", samples=2)
    assert score["accuracy"] == {"direct": 1.5, "step_by_step": 1.5, "majority_vote": 1.5}
    assert "direct 1.500 -30.266 to 33.266 1" in " ".join(describe_score(score).split())


def test_a_key_is_used_or_refused(script):
    prompts = script(lambda *_: "1")
    file = write({"question": "q17", "text": "What is one?", "answer": 1})
    workflow.ask("model", file, samples=0, overrides=["data.prompt_field=text"])
    assert prompts[0].endswith("Question: What is one?\nAnswer:")
    for key in ("train.lr=0.1", "data.text_field=text", "data.dedup=none", "data.sources=other.jsonl"):
        with pytest.raises(workflow.InputError, match=f"--set {key.partition('=')[0]} has no effect"):
            workflow.ask("model", file, overrides=[key])
    with pytest.raises(workflow.InputError, match=r"--set data\.mask_contacts has no effect"):
        workflow.evaluate("model", file, ["data.mask_contacts=true"])
    with pytest.raises(workflow.InputError, match="only says how to read --text"):
        workflow.export("model", "out", overrides=["data.encoding=cp1252"])


def test_with_text_as_well_a_key_may_be_for_either_file(script):
    script(lambda *_: "1")
    Path("text.jsonl").write_text('{"body": "Some text.", "note": "More text."}\n')
    file = write({"question": "What is one?", "answer": 1})
    score = workflow.ask("model", file, text="text.jsonl", samples=0, overrides=["data.text_field=body"])
    assert (score["accuracy"]["direct"], score["bytes"]) == (1, len("Some text."))
