"""Training ViT-B/32 from scratch, from files to update: Diptych's command beside open_clip's, or Transformers."""

import csv
import importlib.util
import io
import json
import tarfile
from pathlib import Path

from peak import caption_flops, image_flops, patch_flops
from PIL import Image
from transformers import AutoTokenizer
from turns import Contender, ending, race

from diptych.models.runtime import Runtime

TOKENIZER = "google-bert/bert-base-uncased"
HAS_OPEN_CLIP = importlib.util.find_spec("open_clip") is not None
MEMORY, CHUNK, LARGEST_TRIED = 8e9, 32, 16_384
THIN_WIDTH, THIN_DEPTH, THIN_CHUNK = 64, 2, 512


class Training:
    def __init__(self, pairs: list[tuple[Path, str]], folder: Path, runtime: Runtime, vocabulary: str) -> None:
        self.folder, self.runtime, self._vocabulary, self._runs = folder, runtime, vocabulary, 0
        captions = self._write_pairs(pairs)
        tokenizer = AutoTokenizer.from_pretrained(vocabulary)
        self._caption_flops = caption_flops(list(map(len, tokenizer(captions).input_ids)))
        for name in ("B-32", "thin") if HAS_OPEN_CLIP else ():
            config = self._config(thin=name == "thin")
            tokenizer.save_pretrained(folder / name)
            (folder / name / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))

    def steps(self, mask: float, rounds: int, peak: float) -> None:
        batch, steps = (64, 1) if self.runtime.device.type == "cpu" else (256, 20)
        standard = ["--model", "ViT-B-32", "--train-data", self.folder / "pairs.csv", "--dataset-type", "csv"]
        standard += ["--csv-separator", ",", "--csv-img-key", "image", "--csv-caption-key", "caption"]
        compiled = ["--torchcompile", "--torchcompile-strategy", "blocks", "--torchcompile-dynamic"]
        bucketed = self._bucketed("B-32", batch)
        title = f"Training B/32, {'half the' if mask else 'all'} patches; pairs"
        # In two heats, since each contender keeps its memory while it waits.
        heats = {
            "--no-compile": {"open_clip, its standard config": standard, "open_clip, bucketed": bucketed},
            "--compile": {"open_clip, bucketed and compiled": bucketed + compiled},
        }
        for flag, peers in heats.items():
            ours = self._ours(f"Diptych, `{flag}`", batch, "--mask", mask, flag)
            theirs = [self._theirs(name, batch, "--force-patch-dropout", mask, *own) for name, own in peers.items()]
            theirs = theirs if HAS_OPEN_CLIP else [self._transformers(batch, flag == "--compile")]
            race(title, [ours, *theirs], batch, steps, rounds, peak / self._flops(mask))

    def large_batch(self, rounds: int, peak: float, batch: int = 512) -> None:
        accumulated = ["--accum-freq", batch // CHUNK, *self._bucketed("B-32", CHUNK)]
        contenders = [self._ours("Diptych", batch, "--chunk-size", CHUNK, "--no-compile")]
        contenders += [self._theirs("open_clip, accumulating, bucketed", CHUNK, *accumulated)]
        race(f"Training B/32, batch {batch}; pairs", contenders, batch, 1, rounds, peak / self._flops(0), warm_up=1)

    def largest_batch(self) -> None:
        """What grows with the batch is its images and its logits, so thin towers show it in minutes."""
        thin = [f"--{tower}-{size}" for tower in ("image", "text") for size in ("width", "depth")]
        thin = [f"{flag}={THIN_WIDTH if 'width' in flag else THIN_DEPTH}" for flag in thin]
        for batch in (LARGEST_TRIED // 4, LARGEST_TRIED // 2, LARGEST_TRIED):
            accumulated = ["--accum-freq", batch // THIN_CHUNK, *self._bucketed("thin", THIN_CHUNK)]
            contenders = [self._ours("Diptych", batch, *thin, "--embed-width", THIN_WIDTH, "--chunk-size", THIN_CHUNK)]
            contenders += [self._theirs("open_clip, accumulating", THIN_CHUNK, *accumulated)]
            for one in contenders:
                one.most_bytes = MEMORY
                with ending([one]):
                    one.run_until(lambda one=one: bool(one.steps))
                memory = f"{one.peak_bytes / 1e9:.1f} GB" if one.steps else f"over {MEMORY / 1e9:g} GB"
                print(f"|One step of thin towers, batch {batch:,}|{one.name}|||{memory}||", flush=True)

    def _flops(self, mask: float) -> float:
        patches = int(49 * (1 - mask))
        forward = image_flops(32, patches, has_class_token=True) + self._caption_flops
        return 3 * forward - patch_flops(32, patches)  # Pixels need no gradient.

    def _ours(self, name: str, batch: int, *flags: object) -> Contender:
        run = self._new_run()
        command = ["-m", "diptych", "train", "clip", self.folder / "pairs.csv", "--arch", "B/32", *self._shared(batch)]
        command += ["--tokenizer", self._vocabulary, "--precision", self.runtime.precision, "--random-crop", 0.9]
        command += ["--optimizer", "adamw"]  # as the peers have
        command += ["--clip-norm", 0, "--holdout", 0, "--log-every", 1, "--save-every", 10**6, "--out", run, *flags]
        return Contender(name, command, run.with_suffix(".log"), '"kind": "train"', run / "metrics.jsonl")

    def _theirs(self, name: str, batch: int, *flags: object) -> Contender:
        run, precision = self._new_run(), {"fp32": "fp32", "bf16": "amp_bf16", "fp16": "amp"}[self.runtime.precision]
        command = ["-m", "open_clip_train.main", *self._shared(batch), "--opt-kwargs", "fused=True"]
        command += ["--precision", precision, "--workers", 1 if self.runtime.device.type == "cpu" else 8]
        command += ["--log-every-n-steps", 1, "--save-frequency", 0, "--logs", run, *flags]
        return Contender(name, command, run.with_suffix(".log"), "Train Epoch: ")

    def _transformers(self, batch: int, compiles: bool) -> Contender:
        command = [Path(__file__).with_name("peer_training.py"), self.folder / "pairs.csv", *self._shared(batch)]
        command += ["--tokenizer", self._vocabulary, "--precision", self.runtime.precision, *["--compile"] * compiles]
        name = "Transformers, bucketed" + " and compiled" * compiles
        return Contender(name, command, self._new_run().with_suffix(".log"), "step with loss")

    def _shared(self, batch: int) -> list[object]:
        return ["--batch-size", batch, "--device", self.runtime.device.type, "--lr", 1e-4, "--epochs", 200]

    def _bucketed(self, model: str, batch: int) -> list[object]:
        flags = ["--model", f"local-dir:{self.folder / model}", "--train-data", self.folder / "pairs.tar"]
        flags += ["--dataset-type", "webdataset", "--dataset-resampled", "--train-num-samples", 10**6]
        return [*flags, "--length-bucketing", "--bucket-chunk", batch]

    def _new_run(self) -> Path:
        self._runs += 1
        return self.folder / f"run-{self._runs}"

    def _write_pairs(self, pairs: list[tuple[Path, str]]) -> list[str]:
        """As a table and as a shard. Diptych embeds a repeated image once, so each is made to differ."""
        rows, seen = [], dict[Path, int]()
        with tarfile.open(self.folder / "pairs.tar", "w") as shard:
            for number in range(LARGEST_TRIED):
                source, caption = pairs[number * len(pairs) // LARGEST_TRIED]
                seen[source], path = seen.get(source, -1) + 1, self.folder / f"{number:06d}.jpg"
                Image.open(source).convert("RGB").rotate(seen[source]).save(path)
                rows.append((path, caption))
                for suffix, content in (("jpg", path.read_bytes()), ("txt", caption.encode())):
                    member = tarfile.TarInfo(f"{number:06d}.{suffix}")
                    member.size = len(content)
                    shard.addfile(member, io.BytesIO(content))
        with (self.folder / "pairs.csv").open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([("image", "caption"), *rows])
        return [caption for _, caption in rows]

    def _config(self, thin: bool) -> dict[str, object]:
        """It pads to the longest text. open_clip's own tokenizer has no padding token, which that needs."""
        import open_clip

        config = open_clip.get_model_config("ViT-B-32") | {"custom_text": True}
        config["text_cfg"] |= {"variable_text": True, "hf_tokenizer_name": self._vocabulary, "vocab_size": 30522}
        config["text_cfg"] |= {"pad_id": 0, "pool_type": "eos", "eos_id": 102}
        if thin:
            config["embed_dim"] = THIN_WIDTH
            config["vision_cfg"] |= {"width": THIN_WIDTH, "layers": THIN_DEPTH}
            config["text_cfg"] |= {"width": THIN_WIDTH, "layers": THIN_DEPTH, "heads": 1}
        return config
