"""Tiny KerasHub tasks that need no download. `python -m hub_tasks FOLDER NAME...` loads them."""

import io
import json
import sys
import traceback
from pathlib import Path

import keras
import keras_hub
import numpy as np
import sentencepiece

import kerchive

if keras.backend.backend() == "torch":
    import torch

    # On some AMD CPUs, oneDNN corrupts the heap in the backward pass of the tiny ResNet below.
    torch.backends.mkldnn.enabled = False

models = keras_hub.models
TEXTS = ["ab ba ab", "ba ab", "ab ab", "b a ba"]
LABELS = np.array([0, 1, 1, 0])
IMAGES = np.random.default_rng(0).uniform(0, 255, (4, 12, 12, 3)).astype("float32")


def gpt2():
    tokens = ["<|endoftext|>", "a", "b", "ab", "ba", "Ġ"]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    tokenizer = models.GPT2Tokenizer(vocabulary=vocabulary, merges=["a b", "b a"])
    preprocessor = models.GPT2CausalLMPreprocessor(tokenizer, sequence_length=8)
    return models.GPT2CausalLM(models.GPT2Backbone(6, 1, 2, 4, 4, 0.1, 8), preprocessor)


def gpt2_with_lora():
    task = gpt2()
    task.backbone.enable_lora(2)
    task.compile(keras.optimizers.Adam(0.05), sampler=keras_hub.samplers.TopPSampler(0.9))
    return task


def bert():
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "ab", "b", "##a", "a"]
    tokenizer = models.BertTokenizer(vocabulary=vocabulary, lowercase=True)
    preprocessor = models.BertTextClassifierPreprocessor(tokenizer, sequence_length=8)
    backbone = models.BertBackbone(9, 1, 2, 4, 4, max_sequence_length=8)
    return models.BertTextClassifier(backbone, 2, preprocessor)


def gemma():
    proto = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXTS),
        model_writer=proto,
        vocab_size=8,
        model_type="WORD",
        minloglevel=2,
        **{f"{name}_id": number for number, name in enumerate(("pad", "bos", "eos", "unk"))},
        **{f"{name}_piece": f"<{name}>" for name in ("pad", "bos", "eos", "unk")},
    )
    tokenizer = models.GemmaTokenizer(proto.getvalue())
    preprocessor = models.GemmaCausalLMPreprocessor(tokenizer, sequence_length=8)
    task = models.GemmaCausalLM(models.GemmaBackbone(8, 1, 2, 1, 4, 4, 2), preprocessor)
    task.backbone.enable_lora(2)
    task.compile(keras.optimizers.Adam(0.05), sampler="greedy")
    return task


def resnet():
    backbone = models.ResNetBackbone([64], [1], [64], [1], [1], "basic_block")
    converter = keras_hub.layers.ResNetImageConverter(image_size=(8, 8), scale=[0.01, 0.02, 0.03])
    preprocessor = models.ResNetImageClassifierPreprocessor(converter)
    return models.ResNetImageClassifier(backbone, 2, preprocessor, dropout=0.2)


TASKS = {make.__name__: make for make in (gpt2, gpt2_with_lora, bert, gemma, resnet)}


def data(task):
    if isinstance(task, models.CausalLM):
        return (TEXTS,)
    return (TEXTS if isinstance(task, models.TextClassifier) else IMAGES), LABELS


def fit(task, epochs=1, **options):
    return task.fit(*data(task), batch_size=2, epochs=epochs, verbose=0, **options)


def answers(task):
    if isinstance(task, models.CausalLM):
        return task.generate(["ab", "ba"], max_length=6)
    return task.predict(data(task)[0], verbose=0).tolist()


def weights(task):
    return [weight.tolist() for weight in task.get_weights()]


def go_on(task):
    """What a task answers, and its logs and weights after another epoch."""
    return {"answers": answers(task), "logs": fit(task).history, "weights": weights(task)}


def save(name, folder):
    """Save a task, and a run of one epoch. Returns how it goes on, and two epochs' weights."""
    keras.utils.set_random_seed(0)
    fit(left_alone := TASKS[name](), epochs=2)
    keras.utils.set_random_seed(0)
    task = TASKS[name]()
    fit(task, callbacks=[kerchive.Checkpoint(folder / name, verbose=False)])
    answers(task)
    report = kerchive.save(task, folder / f"{name}.h5")
    return report, go_on(task), weights(left_alone)


def load(name, folder):
    return go_on(kerchive.load(folder / f"{name}.h5", trusted=["keras_hub"], generators=True))


def restore(name, folder):
    report = kerchive.restore(task := TASKS[name](), folder / f"{name}.h5", generators=True)
    return go_on(task) | {"other_settings": report.other_settings}


def resume(name, folder):
    keras.utils.set_random_seed(0)
    checkpoint = kerchive.Checkpoint(folder / name, verbose=False)
    fit(task := TASKS[name](), epochs=2, callbacks=[checkpoint])
    return {"weights": weights(task), "reasons": checkpoint.resumed.reasons}


def main(folder, *names):
    results = {}
    for name in names:
        for way in (load, restore, resume):
            try:
                results[f"{name}.{way.__name__}"] = way(name, Path(folder))
            except Exception:
                results[f"{name}.{way.__name__}"] = traceback.format_exc()
    Path(folder, "results.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
