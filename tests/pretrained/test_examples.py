"""Short runs of the examples and of the manual's blocks that need the Hub, or a minute."""

import re
import runpy
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

import pytreenet as ptn
from pytreenet.models import GPT2, ResNet

ROOT = Path(__file__).parents[2]


def main_of(example):
    return runpy.run_path(str(ROOT / "examples" / example))["main"]


def test_the_fine_tune_learns_the_digits_and_leaves_the_backbone_alone():
    model, accuracy = main_of("finetune_resnet.py")(["--epochs", "1"])
    assert accuracy > 0.8
    tuned, published = model.state_dict(), ResNet.from_pretrained("timm/resnet18.a1_in1k")
    changed = [k for k, v in published.state_dict().items() if not np.array_equal(tuned[k], v)]
    assert changed == ["fc.weight", "fc.bias"]


def test_lora_learns_the_form_of_an_answer_and_saves_the_adapters_alone(tmp_path):
    path = tmp_path / "adapters.safetensors"
    trained, restored, answers = main_of("lora_gpt2.py")(["--epochs", "2", "--out", str(path)])
    assert set(answers) <= {" setosa", " versicolor", " virginica"}
    assert ptn.tree_equal(trained.eval(), restored)

    saved = load_file(path)
    assert len(saved) == 6 * 4 * 3 and set(saved) > set(trained.trainable_parameters())
    published = GPT2.from_pretrained("distilbert/distilgpt2").state_dict()
    rest = {k: v for k, v in trained.state_dict().items() if k not in saved}
    assert ptn.tree_equal(rest, published)


def test_an_imported_model_is_fine_tuned_and_its_file_gives_the_same_logits(tmp_path):
    options = ["--epochs", "4", "--images", "400", "--out", str(tmp_path / "digits.onnx")]
    accuracy, difference = main_of("import_and_export.py")(options)
    assert accuracy > 0.7 and difference < 1e-3


def after_blocks_of(page):
    scope = {}
    for block in re.findall(r"^```py\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.M | re.S):
        exec(block, scope)
    return scope


def test_the_manuals_blocks_run():
    assert after_blocks_of("pretrained.md")["logits"].shape == (1, 1000)


def test_the_manuals_llama_answers():
    scope = after_blocks_of("language_models.md")
    assert "salt" in scope["tokenizer"].decode(scope["tokens"].tolist())


def test_the_porting_pages_blocks_run():
    assert after_blocks_of("porting.md")["slipped"].first_mismatch == "head"


def test_the_manuals_full_size_faster_rcnn_runs():
    losses = after_blocks_of("faster_rcnn.md")["losses"]
    assert len(losses) == 4 and np.isfinite(list(losses.values())).all()
