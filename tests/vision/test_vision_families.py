"""Each family of vision models against transformers, with images that are not square."""

import random
from types import SimpleNamespace

import pytest
import torch
import transformers
from PIL import Image, ImageDraw, ImageFont
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from nanovllm import SamplingParams
from nanovllm.models.vision.processors import Vision, new_processor
from tests.models.test_families import edit_config, edit_tensors
from tests.support import engine, greedy, is_older
from tests.vision.vision_models import (
    FAMILIES,
    IMAGE,
    Seeing,
    ask,
    assert_sees,
    count_encoded,
    noise,
    tiny_vision,
)

PARAMS = greedy(6, logit_bias={IMAGE: -100})  # transformers takes every placeholder for an image's
WIDE, TALL, OTHER = noise(72, 40), noise(30, 61, 1), noise(72, 40, 2)


@pytest.fixture(scope="module", params=FAMILIES)
def model(request, tmp_path_factory):
    if request.param == "minicpm-v" and is_older("transformers", "5.27"):
        pytest.skip("its images need a later transformers")
    model = tiny_vision(tmp_path_factory.mktemp("vision"), request.param)
    if "moe" in request.param:  # as it was published

        def transpose(tensors):
            stacked = {name: each for name, each in model.oracle.state_dict().items() if ".experts." in name}
            tensors.update({name: each.mT.contiguous() for name, each in stacked.items()})

        edit_tensors(model.folder, transpose)
    if request.param == "gemma4-small":  # as the published ones, it also names an audio tower
        edit_config(model.folder, audio_config={"model_type": "gemma4_audio"})
    return model


def chat(llm, conversations, params=PARAMS):
    return llm.chat(conversations, params, use_tqdm=False)["outputs"]


def test_an_image_is_known_by_its_content(model):
    intro, question = "An introduction that fills two blocks. ", "What is in this picture, if anything?"
    with engine(model.folder) as llm:
        encoded = count_encoded(llm)
        cases = [(WIDE, question), (OTHER, question), (WIDE.copy(), question), (WIDE, "And its colour?")]
        outputs = [chat(llm, ask(intro, image, text))[0] for image, text in cases]
    for output, (image, _) in zip(outputs, cases):
        assert_sees(model, output, [image])
    places = [i for i, id_ in enumerate(outputs[0]["prompt_token_ids"]) if id_ == IMAGE]
    assert outputs[1]["num_cached_tokens"] <= places[0] and outputs[2]["num_cached_tokens"] > places[-1]
    assert len(encoded) == 2


def test_chunks_preemption_and_several_images(model):
    images = [[WIDE, TALL], [TALL], [OTHER, WIDE], [TALL, TALL]]
    conversations = [ask(f"{i}:", *each, "Compare.") for i, each in enumerate(images)]
    both_ways = getattr(model.oracle.config.text_config, "use_bidirectional_attention", None)
    sizes = {"kvcache_block_size": 4, "max_num_batched_tokens": 75 if both_ways else 13, "max_num_seqs": 4}
    with engine(model.folder, **sizes) as llm:
        deltas, outputs = llm.generate_iter(conversations, PARAMS), {}
        for index, output in deltas:
            outputs[index] = output
            llm.sleep()  # it preempts the others, and forgets their images
            llm.wake_up()
        assert llm.stats()["preemptions"] > 0
        together = chat(llm, [*conversations, [{"role": "user", "content": "No image."}]])
    for index, each in enumerate(images):
        assert_sees(model, outputs[index], each)
        assert together[index]["logprobs"] == pytest.approx(outputs[index]["logprobs"], abs=1e-3)


def test_the_tokens_follow_from_the_size_alone(model):
    """The oracle is transformers' own text for the pixels that it has made."""
    rng, family = random.Random(0), type(model.oracle).__name__
    with engine(model.folder) as llm:
        tokenizer = llm.tokenizer
        for _ in range(12):
            image = Image.new("RGB", [round(2 ** rng.uniform(2, 8)) for _ in range(2)])
            if family.startswith("Idefics3"):
                text = transformers.Idefics3Processor(model.processor, tokenizer, image_seq_len=4)
                expected = text(text="<image>", images=[image])["input_ids"][0]
            elif family.startswith("MiniCPM"):
                own = transformers.MiniCPMV4_6Processor
                names = {name: getattr(tokenizer, name) for name in tokenizer.special_tokens_map}
                found = model.processor([image], return_tensors="pt")
                text = own.replace_image_token(
                    SimpleNamespace(**names, slice_mode=True, image_token_divisor=16),
                    found,
                    0,
                    image_token_divisor=16,
                )
                expected = tokenizer.encode(f"<id>0</id>{text}")
            elif family.startswith("Gemma"):
                count = model.processor([image])["num_soft_tokens_per_image"][0]
                expected = tokenizer.encode(f"<open>{'<image>' * count}<close>")
            else:
                expected = [IMAGE] * (model.processor([image])["image_grid_thw"].prod() // 4)
            ids, _ = llm._factory.with_images({"prompt": "<image>", "multi_modal_data": {"image": image}})
            assert ids.tolist() == expected, image.size


@pytest.mark.parametrize("longest_edge", [12, 40, 48])
@pytest.mark.parametrize("splits", [True, False])
def test_the_tiles_that_a_size_foretells_are_those_that_transformers_cuts(longest_edge, splits):
    settings = {"max_image_size": {"longest_edge": 16}, "size": {"longest_edge": longest_edge}}
    config = {"model_type": "idefics3", "vision_config": {"patch_size": 4}}
    ours, rng = new_processor(Vision(config, settings, {"do_image_splitting": splits})), random.Random(0)
    for _ in range(20):
        image = noise(rng.randint(4, 99), rng.randint(4, 99))
        expected = ours.own([image], do_rescale=False, do_normalize=False, return_row_col_info=True)
        assert ours.shape(*image.size).grid == (expected["rows"][0][0], expected["cols"][0][0])
        assert len(ours.shape(*image.size).runs) == ours.pixels(image)["pixel_values"].shape[1]


def test_smolvlm_matches_transformers_and_reads_a_word(smolvlm):
    image = Image.new("RGB", (400, 150), "white")
    ImageDraw.Draw(image).text((30, 30), "TIGER", "black", ImageFont.load_default(90))
    conversation = ask(image, "What word is written here?")
    oracle = transformers.Idefics3ForConditionalGeneration.from_pretrained(smolvlm, dtype=torch.float32)
    settings = {"do_image_splitting": False}  # a split image has 9 tiles, which take a CPU a minute
    whole, split = (Idefics3ImageProcessorPil.from_pretrained(smolvlm, **each) for each in (settings, {}))
    with engine(smolvlm, mm_processor_kwargs=settings) as llm:
        (output,) = chat(llm, conversation, SamplingParams(temperature=0, max_tokens=10, logprobs=0))
        tokenizer = llm.tokenizer
    shallow = {name: {"num_hidden_layers": 1} for name in ("text_config", "vision_config")}
    with engine(smolvlm, load_format="dummy", hf_overrides=shallow) as llm:  # only its ids are used
        (spec,) = llm._factory.chat_requests(conversation, PARAMS, llm._chat({}))
    text = tokenizer.apply_chat_template(conversation, add_generation_prompt=True, tokenize=False)
    for ids, images in (output["prompt_token_ids"], whole), (spec.prompt_ids.tolist(), split):
        processor = transformers.Idefics3Processor(images, tokenizer, image_seq_len=64)
        assert ids == processor(text=text, images=[image])["input_ids"][0]
    assert "tiger" in output["text"].lower() and output["finish_reason"] == "stop"
    assert_sees(Seeing(smolvlm, oracle, whole), output, [image])
