"""A pretrained model, outliers and all, fine-tunes in int8 as it does in bf16."""

from pathlib import Path

from support import export_samples as samples


def test_smollm2_learns_as_much_in_int8(octet, root, optional_data):
    text = optional_data("tinyshakespeare.txt").read_bytes()
    Path("train.txt").write_bytes(text[:60_000])
    Path("val.txt").write_bytes(text[-6_000:])
    model = samples.smollm2()
    settings = [f"model.init={model}", "data.train=train.txt", "data.val=val.txt"]
    settings += ["train.batch=2", "train.length=128", "train.steps=30", "run.device=cpu"]

    def val_loss(matmul):
        config = root / "cfg" / "finetune.cfg"
        return octet.json("train", config, *settings, f"precision.matmul={matmul}")["val_loss"]

    before = octet.json("eval", model, "--data", "val.txt", "--length", 128)["loss"]
    int8, bf16 = val_loss("int8"), val_loss("bf16")
    # Agreeing to within 0.03 means something only if both have learned several times that.
    assert bf16 < before - 0.1
    assert abs(int8 - bf16) < 0.03
