"""update_weights, sleep and wake_up. After an update the engine must equal a fresh one on the new weights."""

import copy
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file

from nanovllm.models.loading.writer import Writer
from nanovllm.runtime.memory import tensors_in
from tests.models.hybrid_models import tiny_hybrid
from tests.models.packing import pack_folder
from tests.models.test_checkpoints import K_PROJ, to_fp8
from tests.models.test_families import DEVICES, MODELS, MOE, edit_config, tiny_minicpm
from tests.support import (
    assert_matches,
    engine,
    greedy,
    ids_of,
    oracle_logprobs,
    random_prompts,
    run,
    tiny_model,
)

FAMILIES = MODELS | {
    "minicpm": ("MiniCPM", {}),
    "hybrid": ("Qwen3_5", {}),
    "hybrid-moe": ("Qwen3_5", {"moe": True}),
}
PROMPTS = random_prompts(5, 40, 70)
WIDE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64}  # two ranks get whole FP8 blocks


def two_models(folder, family="Qwen3", **values):
    if family == "Qwen3_5":
        return [tiny_hybrid(folder / str(seed), seed=seed, **values) for seed in (0, 1)]
    if family == "MiniCPM":
        return [tiny_minicpm(folder / str(seed), seed=seed) for seed in (0, 1)]
    return [tiny_model(folder / str(seed), family, seed=seed, **values) for seed in (0, 1)]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return two_models(tmp_path_factory.mktemp("models"), tie_word_embeddings=True)


def answers(llm):
    llm.reset_prefix_cache()
    return [(output["token_ids"], output["logprobs"]) for output in run(llm, PROMPTS, greedy())]


def fresh_answers(folder, **options):
    with engine(folder, **options) as llm:
        return answers(llm)


def small(device):
    return {"device": device, "max_num_seqs": 4, "max_num_batched_tokens": 64}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", FAMILIES)
def test_every_family_follows_its_trainer(tmp_path, name, device):
    family, values = FAMILIES[name]
    old, new = two_models(tmp_path, family, **values)
    with engine(old.folder, **small(device)) as llm:
        before = answers(llm)
        llm.update_weights(copy.deepcopy(new.oracle).to(device).requires_grad_().named_parameters())
        outputs = run(llm, PROMPTS, greedy())
        assert_matches(new.oracle, outputs)
        assert [output["num_cached_tokens"] for output in outputs] == [0, 0, 0]
        llm.sleep(level=2)
        llm.wake_up()
        llm.update_weights(old.folder)
        assert answers(llm) == before


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("family", "values", "options"),
    [
        ("Qwen3", WIDE, {"quantization": "fp8"}),
        ("Qwen3", {}, {"quantization": "fp8", "dtype": "bfloat16"}),
        ("Qwen3Moe", {**MOE, "moe_intermediate_size": 128}, {"quantization": "fp8"}),
        ("Qwen3", WIDE, {"quantization": "fp8_w8a8", "dtype": "bfloat16"}),
        ("Qwen3", {}, {"kv_cache_quant": "int8"}),
        ("Qwen3_5", {}, {"quantization": "fp8", "kv_cache_quant": "int8"}),
        ("Qwen2", {}, {"kv_cache_quant": "fp8", "dtype": "float16"}),
    ],
)
def test_one_tensor_a_call_into_a_quantized_engine(tmp_path, family, values, options, device):
    if device == "cuda" and "fp8_w8a8" in options.values() and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs FP8 tensor cores")
    old, new = two_models(tmp_path, family, **values)
    with engine(old.folder, **options, **small(device)) as llm:
        for pair in new.oracle.named_parameters():
            llm.update_weights([pair])
        assert answers(llm) == fresh_answers(new.folder, **options, **small(device))


@pytest.mark.parametrize("device", DEVICES)
def test_an_update_may_change_which_keys_stay_unquantized(tmp_path, device):
    old, new = two_models(tmp_path, "Qwen2")
    new.oracle.model.layers[0].self_attn.k_proj.bias[3] = 300
    new.oracle.save_pretrained(new.folder)
    options = {"kv_cache_quant": "int8", **small(device)}
    with engine(old.folder, **options) as llm:
        before, size = answers(llm), llm.stats()["kv_bytes_per_token"]
        llm.update_weights(new.oracle.state_dict())
        assert answers(llm) == fresh_answers(new.folder, **options)
        assert llm.stats()["kv_bytes_per_token"] > size
        llm.update_weights(old.folder)
        assert answers(llm) == before and llm.stats()["kv_bytes_per_token"] == size


def test_fp8_scales_that_happen_to_be_equal_do_not_stay_shared(tmp_path):
    old, new = two_models(tmp_path)  # k and v have 64 rows each, so they lie in one block of 128
    for layer in old.oracle.model.layers:
        layer.self_attn.v_proj.weight.copy_(layer.self_attn.k_proj.weight)
    old.oracle.save_pretrained(old.folder)
    with engine(old.folder, quantization="fp8") as llm:
        llm.update_weights(new.folder)
        assert answers(llm) == fresh_answers(new.folder, quantization="fp8")


@pytest.mark.parametrize("by_channel", [False, True])
def test_fp8_checkpoints_and_then_a_broken_one(tmp_path, by_channel):
    old, new = (to_fp8(model, by_channel) for model in two_models(tmp_path, **WIDE))
    expected, tensors = fresh_answers(new.folder), load_file(new.folder / "model.safetensors")
    with engine(old.folder) as llm:
        for source in new.folder, tensors:
            llm.update_weights(source)
            assert answers(llm) == expected
        broken = load_file(old.folder / "model.safetensors")
        del broken[K_PROJ + ("_scale" if by_channel else "_scale_inv")]
        with pytest.raises(ValueError, match=f"{K_PROJ}.*scale"):
            llm.update_weights(broken)
        assert answers(llm) == expected


def test_scales_that_the_engine_has_no_room_for(tmp_path):
    by_block, by_row = (to_fp8(m, by_row) for by_row, m in enumerate(two_models(tmp_path, **WIDE)))
    for ours, theirs, words in (
        (by_block, by_row, "keeps one for each block"),
        (by_row, by_block, "each row$"),
    ):
        with engine(ours.folder, quantization="fp8_w8a8") as llm, pytest.raises(ValueError, match=words):
            llm.update_weights(theirs.folder)


def test_4_bit_weights_sleep_but_take_no_update(models, tmp_path):
    old, new = models
    pack_folder(old.folder, tmp_path, "awq")
    with engine(tmp_path) as llm, engine(old.folder) as plain:
        before = answers(llm)
        for call in (
            lambda: llm.update_weights(new.folder),
            lambda: llm.sleep(2),
            lambda: plain.update_weights(tmp_path),
        ):
            with pytest.raises(ValueError, match=r"4-bit.*awq"):
                call()
        llm.sleep()
        llm.wake_up()
        assert answers(llm) == before


def test_a_subset_in_any_float_type_and_under_a_wrapper(models):
    old, new = models
    mixed = copy.deepcopy(old.oracle)
    part = {name: t.to(torch.bfloat16) for name, t in new.oracle.state_dict().items() if "layers.1." in name}
    mixed.load_state_dict(part, strict=False)
    with engine(old.folder) as llm:
        llm.update_weights({f"module._orig_mod.{name}": tensor for name, tensor in part.items()})
        for tensor in part.values():
            tensor.zero_()  # the engine has its own copy
        assert_matches(mixed, run(llm, PROMPTS, greedy()))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"model.layers.7.mlp.up_proj.weight": torch.ones(96, 64)}, "no place for model.layers.7"),
        ({K_PROJ: torch.ones(64, 63)}, r"\[64, 63\], but must have \[64, 64\]"),
        ({K_PROJ: torch.ones(64, 64, dtype=torch.int8)}, "float type"),
        ({K_PROJ: torch.ones(64, 64, device="meta")}, "meta"),
        ({K_PROJ: [1.0]}, "pair of a name and a tensor"),
        ({f"module.{K_PROJ}": torch.ones(64, 64)}, "twice"),
        ({"lm_head.weight": torch.ones(311, 64)}, "tied"),
        ({K_PROJ.replace("weight", "lora_A.default.weight"): torch.ones(8, 64)}, "merge_and_unload"),
    ],
)
def test_a_refused_update_changes_nothing(models, change, words):
    old, new = models
    with engine(old.folder) as llm:
        run(llm, PROMPTS, greedy())
        with pytest.raises(ValueError, match=words):
            llm.update_weights({**new.oracle.state_dict(), **change})
        outputs = run(llm, PROMPTS, greedy())
        assert_matches(old.oracle, outputs)
        assert outputs[-1]["num_cached_tokens"] == 64


def test_what_is_not_new_weights_for_this_model(models, tmp_path):
    old, new = models
    other = tiny_model(tmp_path, "Qwen3", rms_norm_eps=0.1)
    edit_config(other.folder, rope_parameters={"rope_theta": 123.0})
    with engine(old.folder) as llm:
        for source, words in (5, "a folder, a model"), ([], "no weights"), (tmp_path, "eps, rope"):
            with pytest.raises(ValueError, match=words):
                llm.update_weights(source)
        with pytest.raises(FileNotFoundError):
            llm.update_weights(tmp_path / "absent")
    with pytest.raises(RuntimeError, match="closed"):
        llm.update_weights(new.folder)


def test_half_an_update_never_runs(models, monkeypatch):
    (old, new), write = models, Writer.write
    with engine(old.folder) as llm:
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(
                Writer, "write", lambda own, name, *rest: 1 / (name != K_PROJ) and write(own, name, *rest)
            )
            llm.update_weights(new.folder)
        with pytest.raises(RuntimeError, match="failed update"):
            run(llm, PROMPTS, greedy())
        llm.update_weights(new.folder)
        assert_matches(new.oracle, run(llm, PROMPTS, greedy()))


def assert_switches_once(old, new, prompt, ids):
    """The first tokens are the old model's. The rest are what the new one makes of all the text before."""
    by_old, by_new = (
        oracle_logprobs(m.oracle, prompt + ids)[len(prompt) - 1 : -1].argmax(-1) for m in (old, new)
    )
    assert any(ids == by_old[:n].tolist() + by_new[n:].tolist() for n in range(1, len(ids) - 8))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("sleeps", [False, True])
@pytest.mark.parametrize("family", ["Qwen3", "Qwen3_5"])
def test_a_running_request_is_computed_again(tmp_path, family, sleeps, device):
    (old, new), prompt = two_models(tmp_path, family), PROMPTS[1]
    with engine(old.folder, **small(device)) as llm:
        ids = []
        for delta in llm.stream(prompt, greedy(40)):
            ids += delta["token_ids"]
            if len(ids) == 12:
                if sleeps:
                    llm.sleep()
                    llm.wake_up()
                llm.update_weights(new.oracle.named_parameters())
        assert_switches_once(old, new, prompt, ids)
        assert_matches(new.oracle, run(llm, [prompt + ids], greedy()))  # from the blocks that it left


def test_an_update_from_another_thread(models, monkeypatch):
    (old, new), prompt = models, PROMPTS[1]
    steps, is_running, is_posted = itertools.count(), threading.Event(), threading.Event()
    with engine(old.folder) as llm, ThreadPoolExecutor(1) as threads:
        executor, driver = llm._client.executor, llm._client._driver
        forward, post = executor.forward, driver.post

        def wait_at_step_10(plan):  # or else the request might end before the update comes
            if next(steps) == 10:
                monkeypatch.setattr(driver, "post", lambda command: (post(command), is_posted.set()))
                is_running.set()
                is_posted.wait(100)
            forward(plan)

        monkeypatch.setattr(executor, "forward", wait_at_step_10)
        outputs = threads.submit(run, llm, [prompt], greedy(40))
        assert is_running.wait(100)
        llm.update_weights(new.oracle.named_parameters())
        assert_switches_once(old, new, prompt, ids_of(outputs.result())[0])


@pytest.mark.parametrize("device", DEVICES)
def test_sleep_as_a_trainer_uses_it(models, device):
    old, new = models
    with engine(old.folder, kv_cache_quant="int8", **small(device)) as llm:
        before, stats = answers(llm), llm.stats()
        llm.wake_up()
        llm.sleep()
        llm.sleep()
        assert llm.is_sleeping and llm.stats() == stats
        for call in lambda: answers(llm), lambda: llm.update_weights(new.folder):
            with pytest.raises(RuntimeError, match=r"asleep.*wake_up"):
                call()
        llm.wake_up(tags=["kv_cache"])
        assert llm.is_sleeping
        llm.wake_up(tags=["weights"])
        assert not llm.is_sleeping and answers(llm) == before

        llm.sleep(level=2)
        weights = tensors_in(llm._client.executor.control.decoder.layers[0].mlp)
        assert not any(weight.untyped_storage().nbytes() for weight in weights)
        llm.wake_up(tags=["weights"])
        *most, last = old.oracle.named_parameters()
        llm.update_weights(most)
        llm.wake_up(tags=["kv_cache"])
        with pytest.raises(RuntimeError, match=f"lacks the weights {last[0]},.*update_weights"):
            answers(llm)
        llm.update_weights([last])
        assert answers(llm) == before

        for call in lambda: llm.sleep(3), lambda: llm.wake_up("weights"), lambda: llm.wake_up(["kv"]):
            with pytest.raises(ValueError, match=r"level|tags"):
                call()
        llm.sleep()  # it can be closed while it sleeps


@pytest.mark.parametrize("device", DEVICES)
def test_a_draft_model_sleeps_too_and_keeps_its_weights(models, device):
    old, new = models
    drafts = {"model": str(new.folder), "num_speculative_tokens": 3, "adaptive": False}
    with engine(old.folder, speculative_config=drafts, **small(device)) as llm:
        assert_matches(old.oracle, run(llm, PROMPTS, greedy()))
        llm.sleep(level=2)
        llm.wake_up()
        llm.update_weights(new.oracle.named_parameters())
        before = llm.stats()
        assert_matches(new.oracle, run(llm, PROMPTS, greedy()))
        drafted, accepted = (llm.stats()[key] - before[key] for key in ("drafted_tokens", "accepted_tokens"))
        assert drafted == accepted > 0  # the two models are now the same


def test_two_ranks(tmp_path):
    old, new = two_models(
        tmp_path, "Qwen3Moe", **WIDE, **{**MOE, "moe_intermediate_size": 256}, attention_bias=True
    )
    options = {"quantization": "fp8", "kv_cache_quant": "int8", "tensor_parallel_size": 2}
    expected = fresh_answers(new.folder, **options)
    with engine(old.folder, **options) as llm:
        before = answers(llm)
        with pytest.raises(ValueError, match="shape"):
            llm.update_weights({K_PROJ: torch.ones(3)})
        llm.update_weights(new.oracle.named_parameters())
        assert answers(llm) == expected
        llm.sleep(level=2)
        with pytest.raises(RuntimeError, match="asleep"):
            answers(llm)
        llm.wake_up()
        llm.update_weights(old.folder)
        assert answers(llm) == before


@pytest.mark.gpu
@pytest.mark.parametrize("level", [1, 2])
def test_sleep_frees_the_gpu_and_rounds_leak_nothing(models, level):
    old, new = models
    with engine(old.folder, num_kvcache_blocks=100_000, **small("cuda")) as llm:
        held = []
        for model in [new, old] * 3:
            awake = torch.cuda.memory_reserved()
            llm.sleep(level)
            held.append(torch.cuda.memory_allocated())
            assert awake - torch.cuda.memory_reserved() > 1 << 30
            waker = threading.Thread(target=llm.wake_up) if model is new else None
            (waker.start(), waker.join()) if waker else llm.wake_up()
            llm.update_weights(model.oracle.named_parameters())
            assert_matches(model.oracle, run(llm, PROMPTS, greedy()))
        # cuBLAS keeps a workspace for each thread, from the first time that it wakes an engine.
        assert held[-1] <= held[2]
