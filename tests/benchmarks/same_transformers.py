"""Checks Freshet's transformers against those of the transformers library, on real weights.

Usage: same_transformers.py FOLDER_OF_PROGRAMS
"""

import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from torch import Tensor

PROMPTS = ["The river rose in the night, and by morning", "Why?", "In 1969, two people landed on"]
TEXT = Path("/usr/share/games/fortunes/science")
ODD_TEXT = "It's  naïve:\t'LL 12345 ½ 日本語 🙂 \u00a0x\u2003\n\n  <|endoftext|>a<|im_start|>   "


class Checks:
    def __init__(self, programs: Path, scratch: Path) -> None:
        self.programs, self.scratch, self.failures = programs, scratch, 0

    def freshet(self, task: str, folder: str, text: str = "", **tensors: Tensor) -> Tensor:
        path = self.scratch / "tensors"
        save_file({name: each.contiguous() for name, each in tensors.items()}, path, {"text": text})
        subprocess.run([self.programs / "dump_transformer", task, folder, path], check=True)
        result: Tensor = load_file(path)["result"].clone()
        return result

    def note(self, what: str, error: float, tolerance: float) -> None:
        print(f"{what}: off by {error:.2g}, of {tolerance:g} allowed", flush=True)
        self.failures += 0 if error <= tolerance else 1

    def close(self, name: str, ours: Tensor, theirs: Tensor) -> None:
        self.note(f"{name}, logits", float((ours - theirs).abs().max() / theirs.abs().max()), 1e-4)

    def equal(self, what: str, ours: Tensor, theirs: Tensor) -> None:
        differing = int((ours != theirs).sum()) if ours.shape == theirs.shape else theirs.numel()
        self.note(f"{what}, {theirs.numel()} tokens", differing, 0)

    def decoder(self, name: str, folder: str) -> None:
        model = load(transformers.AutoModelForCausalLM, folder)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, padding_side="left")
        tokenizer.pad_token = tokenizer.eos_token
        text = TEXT.read_text() + ODD_TEXT
        # AutoTokenizer leaves out steps of the file that its own class for the model does not have.
        file = Path(folder) / "tokenizer.json"
        exact = Tokenizer.from_file(str(file)) if file.exists() else tokenizer.backend_tokenizer
        expected = torch.tensor(exact.encode(text).ids)
        self.equal(f"{name}, tokenizing", self.freshet("tokenize", folder, text), expected)
        ids = expected[:200].reshape(2, 100)
        self.close(name, self.freshet("logits", folder, ids=ids), model(ids).logits)
        model.generation_config.eos_token_id = None
        for prompts in PROMPTS[:1], PROMPTS:
            batch = tokenizer(prompts, padding=True, return_tensors="pt")
            theirs = model.generate(**batch, max_new_tokens=64, do_sample=False)[:, -64:]
            present = batch.attention_mask.bool()
            ours = self.freshet("generate", folder, ids=batch.input_ids, present=present)
            self.equal(f"{name}, greedy at batch {len(prompts)}", ours, theirs)

    def encoders(self) -> None:
        folder = download("google-bert/bert-base-uncased")
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        batch = tokenizer(PROMPTS, PROMPTS[::-1], padding=True, return_tensors="pt")
        present, segments = batch.attention_mask.bool(), batch.token_type_ids
        ours = self.freshet(
            "logits", folder, ids=batch.input_ids, present=present, segments=segments
        )
        self.close("BERT", ours, load(transformers.AutoModelForMaskedLM, folder)(**batch).logits)
        folder = download("google/vit-base-patch16-224")
        images = torch.nn.functional.interpolate(torch.randn(2, 3, 12, 12), 224, mode="bicubic")
        theirs = load(transformers.AutoModelForImageClassification, folder)(images).logits
        self.close("ViT", self.freshet("logits", folder, images=images.permute(0, 2, 3, 1)), theirs)

    def tuning(self, folder: str) -> None:
        """Batches of four rows, whose padding differs, so three replicas get unequal shares."""
        model = load(transformers.AutoModelForCausalLM, folder)
        tokens = transformers.AutoTokenizer.from_pretrained(folder)(TEXT.read_text()).input_ids
        rows = torch.tensor(tokens[: 80 * 33]).reshape(80, 33)
        ids = rows[:, :-1]
        labels = rows[:, 1:].masked_fill(torch.arange(32) >= torch.randint(8, 33, (80, 1)), -100)
        groups = [
            {"params": [each for each in model.parameters() if (each.dim() > 1) == decays]}
            | {"weight_decay": 0.1 * decays}
            for decays in (True, False)
        ]
        optimizer = torch.optim.AdamW(groups, lr=1e-4)
        losses = []
        for x, y in zip(ids.split(4), labels.split(4), strict=True):
            with torch.enable_grad():
                loss = torch.nn.functional.cross_entropy(model(x).logits.flatten(0, 1), y.flatten())
            optimizer.zero_grad()
            torch.autograd.backward(loss)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
            losses.append(loss.item())
        for replicas in "1", "3":
            error = self.freshet(replicas, folder, ids=ids, labels=labels) - torch.tensor(losses)
            self.note(f"20 steps' losses on {replicas} replica(s)", float(error.abs().max()), 1e-3)

    def trained(self, name: str, *flags: str) -> None:
        """The library reads what train_gpt writes."""
        folder = str(self.scratch / name)
        command = [str(self.programs / "train_gpt"), "--data", str(TEXT), "--output", folder]
        subprocess.run([*command, *flags], check=True, stdout=subprocess.DEVNULL)
        self.decoder(name, folder)


def download(name: str) -> str:
    return str(snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"]))


def load(kind: Any, folder: str) -> Any:
    return kind.from_pretrained(folder, dtype=torch.float32).eval()


def main(checks: Checks) -> None:
    gpt2 = download("distilbert/distilgpt2")
    checks.decoder("distilgpt2", gpt2)
    checks.encoders()
    llama = download("HuggingFaceTB/SmolLM2-135M-Instruct")
    checks.decoder("SmolLM2", llama)
    shards = checks.scratch / "shards"
    halved = load(transformers.AutoModelForCausalLM, gpt2).to(torch.bfloat16)
    halved.save_pretrained(shards, max_shard_size="50MB")
    transformers.AutoTokenizer.from_pretrained(gpt2).save_pretrained(shards)
    checks.decoder("distilgpt2 in bf16 shards", str(shards))
    checks.tuning(gpt2)
    checks.trained("trained anew", "--steps", "100")
    checks.trained("tuned with LoRA", "--steps", "5", "--pretrained", gpt2, "--lora", "8")
    sys.exit("Freshet and transformers do not agree" if checks.failures else 0)


if __name__ == "__main__":
    torch.manual_seed(0)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as temporary, torch.no_grad():
        main(Checks(Path(sys.argv[1]), Path(temporary)))
