"""Tiny models that look at pictures, in the formats of the real ones."""

from pathlib import Path

import numpy as np

TAGS = [("general", 9), ("solo", 0), ("blue_theme", 0), ("red_theme", 0), ("^_^", 0), ("hatsune_miku", 4)]


def tagger(home):
    """A WD tagger that sees the mean colour: blue first, from 0 to 255."""
    import onnx
    from onnx import TensorProto, helper, numpy_helper

    weights = np.zeros((3, len(TAGS)), np.float32)
    weights[:, 2], weights[:, 3] = [0.1, 0, -0.1], [-0.1, 0, 0.1]
    constants = {"weights": weights, "bias": np.array([9, 2, -3, -3, -0.5, 9], np.float32)}
    nodes = [
        helper.make_node("ReduceMean", ["input"], ["colour"], axes=[1, 2], keepdims=0),
        helper.make_node("Gemm", ["colour", "weights", "bias"], ["logits"]),
        helper.make_node("Sigmoid", ["logits"], ["output"]),
    ]
    shapes = {"input": ["batch", 32, 32, 3], "output": ["batch", len(TAGS)]}
    given, made = ([helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)] for name, shape in shapes.items())
    stored = [numpy_helper.from_array(value, name) for name, value in constants.items()]
    graph = helper.make_graph(nodes, "tagger", given, made, stored)
    (folder := Path(home, "tagger").absolute()).mkdir()
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8), folder / "model.onnx"
    )
    rows = [f"{index},{name},{category},1" for index, (name, category) in enumerate(TAGS)]
    (folder / "selected_tags.csv").write_text("\n".join(["tag_id,name,category,count", *rows]))
    return folder


def blip(home):
    """A random image-text model that has no chat."""
    import torch
    import transformers

    torch.manual_seed(0)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(f"word{number}" for number in range(40))]
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BlipConfig(
        text_config=sizes | {"vocab_size": len(words), "encoder_hidden_size": 16, "bos_token_id": 2, "sep_token_id": 3},
        vision_config=sizes | {"image_size": 32, "patch_size": 8},
    )
    config.text_config.tie_word_embeddings = config.tie_word_embeddings = False
    transformers.BlipForConditionalGeneration(config).save_pretrained(folder := Path(home, "blip").absolute())
    tokenizer = transformers.BertTokenizer(vocab={word: index for index, word in enumerate(words)})
    pixels = transformers.BlipImageProcessorPil(size={"height": 32, "width": 32})
    transformers.BlipProcessor(pixels, tokenizer).save_pretrained(folder)
    return folder
