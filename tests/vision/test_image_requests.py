"""Images in each method and route, beside the other features, and in bounded memory."""

import base64
import json
import runpy
import shutil
import weakref

import pytest
import torch

from nanovllm import LLM, SamplingParams, compat
from nanovllm.cli import main
from nanovllm.client import gathering
from nanovllm.models.vision.processors import ImageProcessor
from nanovllm.options.engine_config import EngineConfig
from nanovllm.runtime.memory import DryRun
from nanovllm.runtime.step_memory import trial_plans
from nanovllm.start import start
from tests.models.test_families import edit_tensors
from tests.runtime.test_graphs import graphed
from tests.serving.processes import CPU, ROOT, read_records, serving, write_lines
from tests.support import engine, greedy, run
from tests.vision.test_pictures import data_url, saved
from tests.vision.vision_models import (
    IMAGE,
    ask,
    assert_sees,
    count_encoded,
    noise,
    seen_logprobs,
    tiny_vision,
)

PARAMS = greedy(6, logit_bias={IMAGE: -100})
WIDE, TALL = noise(72, 40), noise(30, 61, 1)
BROKEN = saved(WIDE)[:500]  # its header is whole
TEXT = (
    "<s>user:<open><image><close>What?</s><s>assistant:"  # what the template writes for ask(image, "What?")
)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_vision(tmp_path_factory.mktemp("vision"), "qwen3-vl")


@pytest.fixture
def llm(model):
    with engine(model.folder) as llm:
        yield llm


def chat(llm, conversations, params=PARAMS, **options):
    return llm.chat(conversations, params, use_tqdm=False, **options)["outputs"]


def by_url(data, text="What?"):
    image = {"type": "image_url", "image_url": {"url": data_url(data)}}
    return [{"role": "user", "content": [image, {"type": "text", "text": text}]}]


def test_every_way_to_give_an_image(model, llm, tmp_path):
    WIDE.save(path := tmp_path / "wide.png")
    outputs = chat(llm, [*(ask(each, "What?") for each in (WIDE, path, saved(WIDE))), by_url(saved(WIDE))])
    ids, data = outputs[0]["prompt_token_ids"], {"multi_modal_data": {"image": WIDE}}
    outputs += run(llm, [{"prompt": TEXT, **data}, {"prompt_token_ids": ids, **data}], PARAMS)
    assert_sees(model, outputs[0], [WIDE])
    assert {(*each["prompt_token_ids"], *each["token_ids"]) for each in outputs} == {
        (*ids, *outputs[0]["token_ids"])
    }
    streamed = [id_ for delta in llm.stream(ask(WIDE, "What?"), PARAMS) for id_ in delta["token_ids"]]
    with compat.LLM(
        model.folder, device="cpu", num_kvcache_blocks=16, limit_mm_per_prompt={"image": 1}
    ) as other:
        (result,) = other.generate({"prompt": TEXT, **data}, PARAMS, use_tqdm=False)
    assert streamed == result.outputs[0].token_ids == outputs[0]["token_ids"] and result.prompt == TEXT


def test_scores_choices_and_embeddings_see_the_image(model, llm):
    ids, answers = chat(llm, ask(TALL, "What?"))[0]["prompt_token_ids"], llm.tokenizer.encode("yn")
    expected = seen_logprobs(model, ids, [TALL])[-1, answers].tolist()
    prompt = {"prompt": TEXT, "multi_modal_data": {"image": [TALL]}}
    for context in ask(TALL, "What?"), prompt:
        assert llm.choose(context, ["y", "n"])[0]["logprobs"] == pytest.approx(expected, abs=2e-3)
        assert llm.score(context, "y")[0]["logprob"] == pytest.approx(expected[0], abs=2e-3)
    logits = model.oracle.lm_head(torch.from_numpy(llm.embed(prompt)))
    assert torch.corrcoef(torch.stack([logits[0], seen_logprobs(model, ids, [TALL])[-1]]))[0, 1] > 0.9999


def test_a_tool_result_has_images_after_an_earlier_output(model, llm):
    (first,) = chat(llm, messages := ask(WIDE, "Zoom in. <image>"))
    result = ask("Here:", TALL, WIDE)[0] | {"role": "tool"}
    choice = SamplingParams(temperature=0, logprobs=0, structured_outputs={"choice": ["left", "right"]})
    for reply in first, {"role": "assistant", "content": "OK"}:
        (output,) = chat(llm, [*messages, reply, result], choice)
        assert_sees(model, output, [WIDE, TALL, WIDE])
        assert output["text"] in ("left", "right") and output["num_cached_tokens"] >= 64


def test_truncation_drops_whole_images(model, llm):
    (output,) = chat(llm, ask(WIDE, TALL), greedy(1, truncate_prompt_tokens=32 + 14))
    assert_sees(model, output, [TALL])
    with pytest.raises(ValueError, match="cut an image in two"):
        chat(llm, ask(WIDE), greedy(1, truncate_prompt_tokens=30))


def test_a_bad_image_fails_its_request_alone(model, llm, qwen3):
    bad = [ask(TALL, BROKEN), ask(BROKEN), ask(b"no image"), ask(noise(300, 1)), ask(*[WIDE] * 513)]
    first, *failed, last = chat(llm, [ask(TALL), *bad, ask(WIDE)], skip_invalid=True)
    for output, cause in zip(
        failed, ["truncated", "truncated", "image 0", "aspect ratio", "513"], strict=True
    ):
        assert output["finish_reason"] == "error" and cause in output["error"]
    assert_sees(model, first, [TALL])
    assert_sees(model, last, [WIDE])
    for prompt, cause in [
        ({"prompt": TEXT, "multi_modal_data": {"image": [WIDE, TALL]}}, "2 images, but 1 of the placeholder"),
        ({"prompt": TEXT * 2, "multi_modal_data": {"image": WIDE}}, "1 images, but 2 of the placeholder"),
        ({"prompt": TEXT, "multi_modal_data": {"video": [WIDE]}}, "video"),
    ]:
        with pytest.raises(ValueError, match=cause):
            llm.generate(prompt)
    with pytest.raises(ValueError, match="'input_audio' is not supported"):
        llm.chat([{"role": "user", "content": [{"type": "input_audio", "input_audio": {}}]}])
    with engine(qwen3.folder) as other, pytest.raises(ValueError, match="no vision tower"):
        other.chat(ask(WIDE))


def test_few_images_are_in_memory_at_once(model, monkeypatch):
    """The table holds 160 rows, which is four of these images. Each is asked about twice, far apart."""
    alive, most, pixels = weakref.WeakValueDictionary(), [0], ImageProcessor.pixels

    def counted(self, image):
        made = pixels(self, image)
        alive[object()] = made["pixel_values"]
        most[0] = max(most[0], len(alive))
        return made

    monkeypatch.setattr(ImageProcessor, "pixels", counted)
    images = [noise(64, 40, seed) for seed in range(24)]
    with engine(model.folder, max_num_batched_tokens=16, max_num_seqs=3, num_kvcache_blocks=24) as llm:
        encoded = count_encoded(llm)
        outputs = chat(llm, [ask(image, text) for text in ("What?", "Where?") for image in images], greedy(1))
    assert len(encoded) == 24 and most[0] <= 8
    for index in 0, 23, 24, 47:
        assert_sees(model, outputs[index], [images[index % 24]])


def test_an_iterator_may_reuse_its_image_and_is_read_as_memory_allows(model, llm, monkeypatch):
    monkeypatch.setattr(gathering, "MAX_IMAGE_BYTES", 4 * 72 * 40)
    frame, read = WIDE.copy(), []

    def frames():
        for seed in range(10):
            frame.paste(noise(72, 40, seed))
            read.append(seed)
            yield ask(frame)

    for count, (index, output) in enumerate(llm.generate_iter(frames(), PARAMS)):
        assert len(read) <= count + 3
        assert_sees(model, output, [noise(72, 40, index)])
    assert count == 9


@pytest.mark.parametrize(
    "options",
    [
        {"tensor_parallel_size": 2},
        {
            "speculative_config": {
                "method": "ngram",
                "prompt_lookup_min": 1,
                "adaptive": False,
                "num_speculative_tokens": 2,
            }
        },
    ],
    ids=lambda options: next(iter(options)),
)
def test_images_combine_with_other_features(model, options):
    with engine(model.folder, **options) as llm:
        outputs = chat(llm, [ask(WIDE, "What?"), ask("And", TALL)], greedy(24, logit_bias={IMAGE: -100}))
        assert llm.stats()["drafted_tokens"] or "speculative_config" not in options
    for output, image in zip(outputs, (WIDE, TALL)):
        assert_sees(model, output, [image])


def test_a_batch_invariant_image_has_the_same_bits_beside_others(model):
    conversations = [ask(noise(16 + 8 * seed, 16, seed), "What?") for seed in range(4)]
    with engine(model.folder, batch_invariant=True, enable_prefix_caching=False) as llm:
        sizes = count_encoded(llm)
        together = chat(llm, [*conversations, ask(TALL, *[noise(16, 16, seed) for seed in (8, 9)])])
        for conversation, output in zip(conversations, together):
            llm.reset_prefix_cache()
            assert chat(llm, conversation)[0]["logprobs"] == output["logprobs"]
    assert set(sizes) == {1}  # a CPU may give the same bits even so, but a GPU does not
    assert_sees(model, together[0], [noise(16, 16)])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_padded_steps_keep_the_positions_behind_an_image(model, device):
    with graphed(model.folder, device, max_num_batched_tokens=32, max_num_seqs=4) as llm:
        outputs = chat(llm, [ask(WIDE, "A long question. " * 4), ask(TALL), ask(WIDE, TALL)])
    for output, images in zip(outputs, ([WIDE], [TALL], [WIDE, TALL])):
        assert_sees(model, output, images)


def test_updates_reach_the_tower_and_need_not_include_it(model, llm, tmp_path):
    chat(llm, ask(WIDE))
    new = tiny_vision(tmp_path, "qwen3-vl", seed=1)
    llm.update_weights(new.oracle)
    assert_sees(new, chat(llm, ask(WIDE))[0], [WIDE])
    llm.sleep(level=2)
    llm.wake_up()
    llm.update_weights({name: each for name, each in new.oracle.state_dict().items() if "visual" not in name})
    assert_sees(new, chat(llm, ask(WIDE))[0], [WIDE])


def test_the_cap_on_tokens_leaves_room_unless_it_is_given(model):
    def count_tokens(**options):
        with engine(model.folder, **options) as llm:
            return chat(llm, ask(noise(200, 200)), greedy(1))[0]["prompt_token_ids"].count(IMAGE)

    assert (count_tokens(), count_tokens(max_model_len=72), count_tokens(num_kvcache_blocks=4)) == (
        64,
        36,
        25,
    )
    assert count_tokens(max_model_len=160, mm_processor_kwargs={"max_pixels": 6400}) == 100
    with pytest.raises(ValueError, match="max_pixel'"):
        count_tokens(mm_processor_kwargs={"max_pixel": 6400})


def test_without_its_tower_a_model_still_runs_on_text(model, tmp_path):
    folder = shutil.copytree(model.folder, tmp_path / "model")

    def assert_refuses(cause, **options):
        with engine(folder, **options) as llm:
            assert run(llm, "Hello", greedy(1))[0]["token_ids"] == expected
            with pytest.raises(ValueError, match=cause):
                llm.chat(ask(WIDE))

    with LLM(folder, device="cpu", num_kvcache_blocks=8) as llm:
        expected = run(llm, "Hello", greedy(1))[0]["token_ids"]
    assert_refuses("language_model_only", language_model_only=True)
    edit_tensors(folder, lambda tensors: tensors.pop("model.visual.pos_embed.weight"))
    assert_refuses("lacks the tensor model.visual.pos_embed")
    (folder / "preprocessor_config.json").unlink()
    assert_refuses("has no preprocessor_config.json")


def test_the_server_and_batch_files_take_only_data_urls(model, llm, tmp_path):
    WIDE.save(path := tmp_path / "wide.png")
    (expected,) = chat(llm, ask(WIDE, "What?"), SamplingParams(temperature=0, max_tokens=4))
    limits, url = {"temperature": 0, "max_tokens": 4}, data_url(saved(WIDE))
    text, count = expected["message"]["content"], len(expected["prompt_token_ids"])
    refused = {
        "no file is opened": [{"role": "user", "content": [{"type": "image", "image": str(path)}]}],
        "nothing is fetched": [
            {"role": "user", "content": [{"type": "image_url", "image_url": {"url": str(path)}}]}
        ],
        "truncated": by_url(BROKEN),
    }
    large = by_url(saved(WIDE) + bytes(7 << 20))  # beyond the limit on a body of text
    with serving(model.folder, tmp_path) as server:
        reply = server.client().chat.completions.create(model="", messages=large, **limits)
        assert (reply.choices[0].message.content, reply.usage.prompt_tokens) == (text, count)
        parts = [{"type": "input_image", "image_url": url}, {"type": "input_text", "text": "What?"}]
        request = {"input": [{"role": "user", "content": parts}], "temperature": 0, "max_output_tokens": 4}
        assert server.client().responses.create(model="", **request).output_text == text
        source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(saved(WIDE)).decode()}
        blocks = [{"type": "image", "source": source}, {"type": "text", "text": "What?"}]
        body = {"messages": [{"role": "user", "content": blocks}], **limits}
        assert json.loads(server.fetch("/v1/messages", body)[1])["content"][0]["text"] == text
        assert json.loads(server.fetch("/v1/messages/count_tokens", body)[1]) == {"input_tokens": count}
        for cause, messages in refused.items():
            for route in "/v1/chat/completions", "/tokenize":
                status, error = server.fetch(route, {"messages": messages, "stream": True})
                assert status == 400 and cause in error
        # The reply would tell whether a file exists, if it were opened.
        by_path = [{"role": "user", "content": [{"type": "image", "image": "missing"}]}]
        for route, field in ("/v1/embeddings", "input"), ("/v1/completions", "prompt"):
            for prompt in by_path, {"prompt": TEXT, "multi_modal_data": {"image": "missing"}}:
                status, error = server.fetch(route, {field: [prompt]})
                assert status == 400 and "no such file" not in error

    write_lines(tmp_path / "in", [{"messages": each, **limits} for each in (large, *refused.values())])
    main(["run-batch", str(model.folder), "-i", str(tmp_path / "in"), "-o", str(tmp_path / "out"), *CPU])
    answered, *failed = sorted(read_records(tmp_path / "out"), key=lambda record: record["custom_id"])
    assert answered["response"]["body"]["choices"][0]["message"]["content"] == text
    assert all(cause in json.dumps(record) for cause, record in zip(refused, failed, strict=True))


def test_extract_reads_a_column_of_image_files(model, tmp_path, monkeypatch):
    WIDE.save(tmp_path / "wide.png")
    (tmp_path / "in.csv").write_text("file\nwide.png\nmissing.png\n")
    flags = ["--images", "--column", "file", "--model", str(model.folder), *CPU]
    monkeypatch.setattr("sys.argv", ["extract.py", str(tmp_path / "in.csv"), *flags])
    found, missing = runpy.run_path(str(ROOT / "examples/extract.py"), run_name="__main__")[
        "found"
    ].itertuples()
    assert 0 <= found.age <= 120 and "missing.png: there is no such file" in missing.error


@pytest.mark.parametrize("method", ["mtp", "draft_model"])
def test_a_model_drafts_behind_an_image(method, tmp_path):
    model = tiny_vision(tmp_path, "qwen3.5")
    settings = {"method": method, "num_speculative_tokens": 2, "adaptive": False}
    if method == "mtp":  # any weights do for the head, so it gets those of the last layer
        last, own = "model.language_model.layers.2.", model.oracle.state_dict()
        head = {k.replace(last, "mtp.layers.0."): v.clone() for k, v in own.items() if k.startswith(last)}
        head |= {
            f"mtp.{name}.weight": torch.ones(64)
            for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
        }
        edit_tensors(tmp_path, lambda tensors: tensors.update(head, **{"mtp.fc.weight": torch.eye(64, 128)}))
    else:
        settings["model"] = str(tmp_path)
    with engine(tmp_path, speculative_config=settings, max_num_batched_tokens=40) as llm:
        outputs = chat(llm, [ask(WIDE, "What?"), ask("And", TALL)], greedy(12, logit_bias={IMAGE: -100}))
        assert llm.stats()["drafted_tokens"]
    for output, image in zip(outputs, (WIDE, TALL)):
        assert_sees(model, output, [image])


def test_the_tower_is_in_the_memory_plan_and_yields_to_the_context(model):
    def planned(gib, **tower):
        return start(EngineConfig(model.folder, hf_overrides={"vision_config": tower}), DryRun(gib)).executor

    roomy, tight = (planned(gib, intermediate_size=1 << 18) for gib in (12, 1.5))
    heavy = planned(3.5, num_position_embeddings=1 << 24).limits  # it leaves less than 2 GiB
    assert heavy.max_image_tokens and heavy.max_num_batched_tokens == 2048  # as for text alone
    assert roomy.limits.max_image_tokens == 64 and roomy.weight_bytes > 1 << 26
    assert tight.limits.max_image_tokens == 0 and tight.limits.max_model_len == 1024


def test_the_trial_steps_run_the_tower(llm):
    control, encoded = llm._client.executor.control, count_encoded(llm)
    control.forward(trial_plans(control.decoder, control.limits._replace(max_model_len=32))[0])
    assert max(encoded) >= 2
