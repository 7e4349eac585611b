"""Opens a draft model's files, and loads a checkpoint's own head."""

from dataclasses import replace

from tokenizers import Tokenizer

from nanovllm.models.decoder import Attention, Decoder
from nanovllm.models.drafter import Head, in_4_bits
from nanovllm.models.fields import naming
from nanovllm.models.loading.checkpoint import Checkpoint, open_checkpoint
from nanovllm.models.loading.loader import Loader
from nanovllm.models.loading.tensors import Part, RandomTensors, Tensors
from nanovllm.ops.int4 import LARGEST_GROUP
from nanovllm.options.engine_config import EngineConfig
from nanovllm.options.speculative_config import SpeculativeConfig

DRAFT_MODEL = "speculative_config's model"  # as errors call it
COPY_SHARE = 0.2  # of the memory that is left after the weights, the most that a 4-bit `lm_head` may take


def open_draft(
    config: EngineConfig, settings: SpeculativeConfig, main: Checkpoint, with_weights: bool
) -> Checkpoint:
    """Raises if it cannot draft for the main model, before its weights are downloaded."""
    shared = "device", "dtype", "load_format", "kv_cache_quant", "attention_backend", "download_dir"
    with naming(DRAFT_MODEL):
        own = EngineConfig(
            settings.model,
            language_model_only=True,
            revision=settings.revision,
            quantization=settings.quantization,
            **{name: getattr(config, name) for name in shared},
        )
        draft = open_checkpoint(own, with_weights=False)
        _check_vocabulary(draft, main)
        draft = open_checkpoint(own) if with_weights else draft
    return replace(draft, model=replace(draft.model, frees_blocks=False))  # it uses the ordinary blocks


def check_head(checkpoint: Checkpoint, tensors: Tensors) -> None:
    is_stored = isinstance(tensors, RandomTensors) or "mtp.norm.weight" in tensors
    if not (checkpoint.model.may_have_head and is_stored):
        raise ValueError(
            f"speculative_config's method 'mtp' needs a head, but {checkpoint.folder} has none. Qwen3.5 "
            "and later come with one, as the tensors mtp.*, which fine-tuning and quantizing often drop. Use "
            "the method 'ngram', or a draft model."
        )


def load_head(loader: Loader, main: Decoder, room: int) -> tuple[Decoder, Head]:
    """A pass reads all of `lm_head`, which outweighs the head's layer. So it gets a copy in 4 bits.

    Such a copy changes only which tokens are drafted. `room` is the memory that is left, or 0 for no copy.
    """
    index, attention = next(
        (i, each.mixer) for i, each in enumerate(main.layers) if isinstance(each.mixer, Attention)
    )
    config, hidden = replace(main.config.of_layer(index), num_layers=1), main.config.hidden_size
    loader = replace(loader, config=config)
    head = Head(
        loader.norm("mtp.pre_fc_norm_embedding", hidden),
        loader.norm("mtp.pre_fc_norm_hidden", hidden),
        loader.table.matrix(Part("mtp.fc.weight", (hidden, 2 * hidden))),
    )
    layer, lm_head = loader.layer("mtp.layers.0", lambda rope: attention.rotary.table), main.lm_head
    if not lm_head.format and hidden % LARGEST_GROUP == 0 and lm_head.data.numel() // 2 < COPY_SHARE * room:
        lm_head = in_4_bits(lm_head.data)
    final_norm = loader.norm("mtp.norm", hidden)
    return Decoder(config, main.ops, main.ranks, main.embedding, [layer], final_norm, lm_head), head


def _check_vocabulary(draft: Checkpoint, main: Checkpoint) -> None:
    if draft.model.vocab_size != main.model.vocab_size:
        raise ValueError(
            f"its vocabulary has {draft.model.vocab_size:,} tokens, but the main model's has "
            f"{main.model.vocab_size:,}; they must be the same"
        )
    files = [checkpoint.tokenizer_folder / "tokenizer.json" for checkpoint in (draft, main)]
    if all(file.is_file() for file in files):
        try:
            ours, theirs = (Tokenizer.from_file(str(file)).get_vocab(False) for file in files)
        except Exception as error:  # the library raises no more specific type
            raise ValueError(f"cannot compare {files[0]} with {files[1]}: {error}") from None
        if ours != theirs:
            raise ValueError("its tokenizer.json has another vocabulary than the main model's")
