"""Compares the Llama example with transformers and PyTorch DDP, and uses it as a person would.

tools/llama_check runs this, and names the programs in LLAMA and IMPORT_GPT2.
"""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import unittest
from pathlib import Path

import numpy as np
import tokenizers
import torch
import transformers
from huggingface_hub import snapshot_download

from bench.gpu import llama as gpu_stage
from bench.gpu.verdicts import Verdicts
from bench.llama_runs import example, host_bytes, largest_difference, peer, train

PROGRAM = os.environ["LLAMA"]
# Large weights make the loss depend visibly on every setting.
TINY = {
    "vocab_size": 256,
    "hidden_size": 48,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "initializer_range": 0.3,
    "tie_word_embeddings": True,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
UNUSUAL = TINY | {
    "tie_word_embeddings": False,
    "attention_bias": True,
    "mlp_bias": True,
    "head_dim": 16,
    "rms_norm_eps": 0.05,
    "pad_token_id": ord(" "),
    "rope_parameters": LLAMA3_ROPE,
}
transformers.logging.disable_progress_bar()


def validation_loss(output):
    return float(re.search(r"validation loss (\S+)\n$", output)[1])


def run(*words):
    return subprocess.run([PROGRAM, *map(str, words)], capture_output=True, text=True)


def save_model(folder, settings, **options):
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**settings))
    for tensor in model.parameters():
        if tensor.dim() == 1:
            tensor.data += 0.2 * torch.randn_like(tensor)
    model.to(options.pop("dtype", torch.float32)).save_pretrained(folder, **options)
    return folder


def edit_config(folder, remove=(), **changes):
    config = json.loads((folder / "config.json").read_text())
    kept = {key: value for key, value in config.items() if key not in remove}
    (folder / "config.json").write_text(json.dumps(kept | changes))


class Case(unittest.TestCase):
    context = 32

    def setUp(self):
        self.scratch = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.tokens = self.scratch / "tokens.npy"

    def flags(self, model):
        return {"init": model, "tokens": self.tokens, "context": self.context, "ranks": 2}

    def words(self, model):
        return [f"--{name}={value}" for name, value in self.flags(model).items()]

    def succeeds(self, *words):
        result = run(*words)
        self.assertEqual(result.returncode, 0, result.stderr)
        return result.stdout

    def reference_loss(self, folder, dtype=torch.float32):
        """Over the last tenth of the windows."""
        model, report = transformers.LlamaForCausalLM.from_pretrained(
            folder, dtype=dtype, output_loading_info=True
        )
        self.assertFalse(any(report.values()), report)
        tokens = torch.from_numpy(np.load(self.tokens).astype(np.int64))
        windows = tokens.unfold(0, self.context + 1, self.context)
        with torch.no_grad():
            losses = [
                torch.nn.functional.cross_entropy(model(w[None, :-1]).logits[0].float(), w[1:])
                for w in windows[len(windows) * 9 // 10 :]
            ]
        return torch.stack(losses).mean().item()

    def check_close(self, what, ours, theirs, tolerance):
        print(f"\n{what}: ddp {ours:.4f}, transformers {theirs:.6f}", file=sys.stderr)
        self.assertAlmostEqual(ours, theirs, delta=tolerance, msg=what)

    def check_fine_tuning(self, model, tolerance, **recipe):
        before = validation_loss(self.succeeds(*self.words(model), "--steps=0"))
        self.check_close("before", before, self.reference_loss(model), tolerance)

        flags = self.flags(model) | recipe | {"steps": 20}
        tuned = self.scratch / "tuned"
        ours = train([PROGRAM, "--no-shuffle"], export=tuned, **flags)
        difference = largest_difference(ours, train(peer(), **flags))
        print(f"\n20 losses are within {difference:.1e} of PyTorch DDP's", file=sys.stderr)
        self.assertLess(difference, tolerance)
        self.assertIn("tokens/s", ours.output)

        after = validation_loss(ours.output)
        self.assertLess(after, before - 0.02)
        self.check_close("after", after, self.reference_loss(tuned, "auto"), tolerance)


class TinyLlama(Case):
    def setUp(self):
        super().setUp()
        text = b"".join(f"{n} squared is {n * n}.\n".encode() for n in range(400))
        (self.scratch / "text").write_bytes(text)
        np.save(self.tokens, np.frombuffer(text, np.uint8))
        self.model = save_model(self.scratch / "my model ü", TINY)

    def refuses(self, message, *words):
        result = run(*words)
        self.assertNotEqual(result.returncode, 0, words)
        self.assertIn(message, result.stderr)
        self.assertEqual(result.stderr.count("\n"), 1, result.stderr)

    def test_a_tied_model_follows_pytorch(self):
        self.check_fine_tuning(self.model, 2e-4, batch=4, lr=3e-3)

    def test_a_model_of_bf16_shards_with_every_setting_follows_pytorch(self):
        model = save_model(self.scratch / "m", UNUSUAL, dtype=torch.bfloat16, max_shard_size="30KB")
        self.assertTrue((model / "model.safetensors.index.json").exists())
        self.check_fine_tuning(model, 2e-4, batch=4, lr=3e-3, sharding="zero3")

        next(model.glob("model-00002-*")).unlink()
        self.refuses("model-00002-", *self.words(model))

    def test_the_configuration_of_version_4_is_honoured(self):
        losses = []
        for scaling in None, {"type": "linear", "factor": 4.0}, LLAMA3_ROPE:
            scaling = scaling and {k: v for k, v in scaling.items() if k != "rope_theta"}
            old_keys = {"rope_theta": 50, "rope_scaling": scaling, "torch_dtype": "float32"}
            edit_config(self.model, ["rope_parameters", "dtype", "head_dim"], **old_keys)
            ours = validation_loss(self.succeeds(*self.words(self.model), "--steps=0"))
            self.check_close(scaling, ours, self.reference_loss(self.model), 2e-4)
            losses.append(ours)
        self.assertGreater(np.diff(sorted(losses)).min(), 1e-3)

    def test_layouts_give_the_same_losses_and_precisions_nearly(self):
        flags = self.flags(self.model) | {"steps": 10, "batch": 5, "lr": 3e-3}
        alone = train(example(PROGRAM), **flags | {"ranks": 1})
        for words, tolerance in [
            ("--sharding=zero1", 1e-4),
            ("--pipeline=3 --schedule=zero-bubble", 1e-4),
            ("--stages=2 --sharding=zero2 --recompute", 1e-4),
            ("--sharding=zero2 --micro-batch=4", 1e-4),
            ("--sharding=zero3", 1e-4),
            ("--sharding=zero3 --recompute --micro-batch=1", 1e-4),
            ("--recompute", 1e-4),
            ("--precision=bf16 --sharding=zero2", 0.05),
            ("--precision=bf16 --autocast --sharding=zero3 --recompute", 0.05),
            ("--precision=bf16 --autocast --micro-batch=1", 0.05),
            ("--precision=fp16 --sharding=zero1", 0.01),
            ("--precision=fp16 --autocast", 0.01),
        ]:
            with self.subTest(words):
                other = train([*example(PROGRAM), *words.split()], **flags | {"ranks": 3})
                self.assertLess(largest_difference(other, alone), tolerance)
                self.assertEqual(other.steps[0]["loss_scale"] > 1, "fp16" in words)
                if "precision" in words:
                    self.assertGreater(largest_difference(other, alone), 1e-5)

    def test_split_layers_follow_pytorch_and_export_the_whole_model(self):
        model = save_model(self.scratch / "m", UNUSUAL | {"num_key_value_heads": 3})
        flags = self.flags(model) | {"steps": 10, "batch": 4, "lr": 3e-3}
        theirs = train(peer(), **flags)
        for words in [
            "--ranks=3 --tensor=3",
            "--ranks=4 --tensor=2 --sharding=zero3 --recompute --sequence-parallel",
            "--ranks=2 --pipeline=2 --schedule=zero-bubble --stages=4",
            "--ranks=8 --tensor=2 --pipeline=2 --schedule=zero-bubble --sequence-parallel",
        ]:
            with self.subTest(words):
                own = {name: value for name, value in flags.items() if name != "ranks"}
                tuned = self.scratch / "tuned"
                ours = train([PROGRAM, "--no-shuffle", *words.split()], export=tuned, **own)
                self.assertLess(largest_difference(ours, theirs), 2e-4)
                after = validation_loss(ours.output)
                self.check_close(words, after, self.reference_loss(tuned), 2e-4)
        self.refuses("'num_key_value_heads', which is 3", *self.words(model), "--tensor=4")

    def test_muon_learns_and_sharding_it_changes_no_loss(self):
        flags = self.flags(self.model) | {"steps": 10, "batch": 5, "lr": 3e-3}
        before = validation_loss(self.succeeds(*self.words(self.model), "--steps=0"))
        muon = train(example(PROGRAM), **flags | {"optimizer": "muon", "ranks": 1})
        self.assertLess(validation_loss(muon.output), before - 0.02)
        self.assertGreater(largest_difference(muon, train(example(PROGRAM), **flags)), 1e-2)
        for sharding in "zero1", "zero3":
            with self.subTest(sharding):
                layout = {"optimizer": "muon", "ranks": 3, "sharding": sharding}
                other = train(example(PROGRAM), **flags | layout)
                self.assertLess(largest_difference(other, muon), 1e-4)

    def test_the_stage_of_gpu_check_runs_on_the_cpu(self):
        flags = gpu_stage.write_inputs(self.scratch, TINY) | {"device": "cpu", "ranks": 1}
        flags |= {"steps": 6, "context": 32, "batch": 2}
        verdicts = Verdicts()
        gpu_stage.check_losses(verdicts, PROGRAM, flags)
        self.assertEqual(verdicts.counts, {"passed": 6, "failed": 0, "skipped": 0})
        # Only a benchmark may judge speed, so this asks for a result and not for a good one.
        gpu_stage.check_cost(verdicts, PROGRAM, flags, host_bytes)
        self.assertEqual(sum(verdicts.counts.values()), 8)

    def test_an_export_has_the_type_of_its_weights(self):
        tuned = self.scratch / "tuned"
        words = [*self.words(self.model), "--steps=5", "--precision=bf16", f"--export={tuned}"]
        for more, dtype in ([], torch.bfloat16), (["--autocast"], torch.float32):
            ours = validation_loss(self.succeeds(*words, *more))
            self.assertEqual(transformers.AutoModelForCausalLM.from_pretrained(tuned).dtype, dtype)
            self.check_close(dtype, ours, self.reference_loss(tuned, "auto"), 0.02)

    def test_random_weights_learn_a_text_and_keep_its_alphabet(self):
        (self.model / "model.safetensors").unlink()
        edit_config(self.model, initializer_range=0.02)
        words = [f"--data={self.scratch}/text", "--context=32", "--ranks=2"]
        output = self.succeeds(f"--init={self.model}", *words, "--steps=0")
        count = transformers.LlamaForCausalLM(transformers.LlamaConfig(**TINY)).num_parameters()
        self.assertIn(f"evaluating {count} random parameters", output)
        self.assertAlmostEqual(validation_loss(output), np.log(256), delta=0.1)

        small = self.scratch / "small"
        trained = self.succeeds(*words, "--steps=60", "--lr=3e-3", f"--export={small}")
        self.assertLess(validation_loss(trained), 1.5)
        again = self.succeeds(*words, "--steps=0", f"--init={small}")
        self.assertEqual(validation_loss(again), validation_loss(trained))
        self.refuses("other bytes", f"--init={small}", "--data=README.md")

    def start(self, words, until):
        process = subprocess.Popen([PROGRAM, *words], stdout=subprocess.PIPE, text=True)
        self.addCleanup(process.kill)
        while not until():
            self.assertIsNone(process.poll())
            time.sleep(0.005)
        return process

    def test_a_run_resumes_after_a_notice_and_outlives_a_rank(self):
        words = [*self.words(self.model), "--steps=400", "--batch=2", "--lr=1e-3"]
        unbroken = validation_loss(self.succeeds(*words))

        saving = [*words, f"--checkpoint={self.scratch}/run", "--save-every=5"]
        process = self.start(saving, lambda: any(self.scratch.glob("run/step-*")))
        process.terminate()
        self.assertIn("saved and stopped", process.communicate()[0])
        self.assertEqual(process.returncode, 75)
        resumed = self.succeeds(*saving)
        self.assertIn("resumed from", resumed)
        self.assertEqual(validation_loss(resumed), unbroken)

        metrics = self.scratch / "metrics"
        elastic = [*words, "--min-ranks=1", f"--metrics={metrics}"]
        process = self.start(elastic, lambda: metrics.exists() and metrics.stat().st_size > 999)
        ranks = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
        os.kill(int(ranks[-1]), signal.SIGKILL)
        output = process.communicate()[0]
        self.assertIn("resumed from", output)
        self.assertAlmostEqual(validation_loss(output), unbroken, delta=2e-3)

        self.refuses("context", *saving, "--context=16")
        tokens = np.load(self.tokens)
        np.save(self.tokens, tokens[::-1])
        self.refuses("hash_of_training_tokens", *saving)
        np.save(self.tokens, tokens)
        save_model(self.model, TINY | {"initializer_range": 0.2})
        self.refuses("hash_of_init_weights", *saving)
        edit_config(self.model, rms_norm_eps=0.1)
        self.refuses("hash_of_config", *saving)

    def test_a_setting_that_is_not_implemented_is_refused_by_name(self):
        original = (self.model / "config.json").read_text()
        for key, value in [
            ("model_type", "qwen2"),
            ("architectures", ["LlamaForSequenceClassification"]),
            ("hidden_act", "gelu"),
            ("attention_dropout", 0.1),
            ("sliding_window", 16),
            ("partial_rotary_factor", 0.5),
            ("rope_interleaved", True),
            ("rope_theta", 123),
            ("rope_parameters", {"rope_type": "yarn", "factor": 4}),
            ("rope_parameters", {"rope_type": "linear"}),
            ("rope_parameters", {"rope_type": "default", "mrope_section": [1]}),
            ("quantization_config", {"bits": 4}),
            ("num_key_value_heads", 4),
            ("hidden_size", "48"),
            ("pad_token_id", 256),
            ("a_future_setting", 1),
        ]:
            with self.subTest(key=key, value=value):
                (self.model / "config.json").write_text(original)
                edit_config(self.model, **{key: value})
                self.refuses(f"'{key}", *self.words(self.model))

    def test_mistakes_are_one_line_and_come_before_training(self):
        words = self.words(self.model)
        self.refuses("hf download", "--init=HuggingFaceTB/SmolLM2-135M")
        self.refuses("name the folder", f"--init={self.model}/config.json")
        self.refuses("config.json': No such file", f"--init={self.scratch}")
        self.refuses("--tokens requires --init", f"--tokens={self.tokens}")
        self.refuses("not 'zero4'", *words, "--sharding=zero4")
        self.refuses("--autocast needs", *words, "--autocast")
        self.refuses("at most 2048", *words, "--context=4096")
        self.refuses("would overwrite", *words, f"--export={self.model}/")
        self.refuses("cannot make the folder", *words, f"--export={self.tokens}")
        other = save_model(self.scratch / "other", TINY)
        self.refuses("is not from an earlier export", *words, f"--export={other}")
        self.refuses("it is a text", f"--init={self.model}", f"--tokens={self.scratch}/text")
        np.save(self.scratch / "late.npy", np.append(np.load(self.tokens), 256))
        self.refuses("is 256, but", f"--init={self.model}", f"--tokens={self.scratch}/late.npy")
        if not torch.cuda.is_available():
            self.assertRegex(run(*words, "--device=cuda").stderr, "needs a build with nvcc|GPU")

        (self.model / "model.safetensors").rename(self.model / "pytorch_model.bin")
        self.refuses("it has pytorch_model.bin, but neither", *words)
        download = self.model / ".cache/huggingface/download"
        download.mkdir(parents=True)
        (self.model / "pytorch_model.bin").rename(download / "x.incomplete")
        self.refuses("it has x.incomplete, but neither", *words)
        separate = save_model(self.scratch / "separate", TINY | {"tie_word_embeddings": False})
        edit_config(separate, tie_word_embeddings=True)
        self.refuses("differ there, but are tied", *self.words(separate))
        shutil.copy(separate / "config.json", save_model(self.model, TINY))
        edit_config(self.model, tie_word_embeddings=False)
        self.refuses("do not fit 'tie_word_embeddings'", *words)

    def test_token_files_add_up_and_held_out_ones_are_not_trained_on(self):
        tokens = np.load(self.tokens)
        for name, part in zip("abc", np.split(tokens[:3000], 3), strict=True):
            np.save(self.scratch / f"part_{name}.npy", part)
        a, b, c = sorted(self.scratch.glob("part_*"))
        words = [f"--init={self.model}", "--context=32", "--steps=0", f"--held-out={c}"]
        loss = validation_loss(self.succeeds(*words))
        for given in ["--tokens", a, "--tokens", b], ["--tokens", self.scratch / "part_*"]:
            output = self.succeeds(*words, *given)
            self.assertIn("on 2000 tokens", output)
            self.assertEqual(validation_loss(output), loss)

    def test_tokens_come_from_the_tokenizer_which_an_export_keeps(self):
        vocabulary = {"?": 0, "to": 1, "be": 2, "\n": 3}
        tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "?"))
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Split(" ", "removed")
        transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(self.model)
        text = self.scratch / "text"
        text.write_bytes(b"\xef\xbb\xbf" + b"to be or \r\n " * 50)
        script = [sys.executable, "examples/llama/make_tokens.py"]
        subprocess.run([*script, self.model, text, self.tokens], check=True, capture_output=True)
        self.assertEqual(np.load(self.tokens).tolist(), [1, 2, 0, 3] * 50)

        self.refuses("make_tokens.py", f"--init={self.model}", f"--data={text}")
        self.succeeds(*self.words(self.model), "--steps=1", f"--export={self.scratch}/tuned")
        kept = transformers.AutoTokenizer.from_pretrained(self.scratch / "tuned")
        self.assertEqual(kept("be to").input_ids, [2, 1])


class Gpt2(Case):
    def check_features(self, folder):
        command = [os.environ["IMPORT_GPT2"], folder]
        ours = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.split()
        model = transformers.GPT2Model.from_pretrained(folder)
        theirs = model(torch.arange(8)[None]).last_hidden_state[0, -1].detach()
        torch.testing.assert_close(torch.tensor([*map(float, ours)]), theirs, atol=1e-3, rtol=1e-4)


class TinyGpt2(Gpt2):
    def test_it_loads_into_linear_layers_under_a_new_head(self):
        config = transformers.GPT2Config(n_embd=128, n_layer=2, n_head=4, initializer_range=0.1)
        transformers.GPT2LMHeadModel(config).save_pretrained(self.scratch, max_shard_size="1MB")
        self.check_features(self.scratch)


class Published(Gpt2):
    """These download their models. TEXT names what to train on."""

    context = 256

    def test_gpt2_loads_into_linear_layers(self):
        files = ["config.json", "model.safetensors"]
        self.check_features(snapshot_download("openai-community/gpt2", allow_patterns=files))

    def test_smollm2_follows_pytorch(self):
        model = snapshot_download("HuggingFaceTB/SmolLM2-135M")
        script = [sys.executable, "examples/llama/make_tokens.py"]
        subprocess.run([*script, model, os.environ["TEXT"], self.tokens], check=True)
        self.check_fine_tuning(model, 1e-3, batch=2)

    def test_smollm2_on_three_tensor_ranks_has_the_loss_of_transformers(self):
        model = snapshot_download("HuggingFaceTB/SmolLM2-135M")
        script = [sys.executable, "examples/llama/make_tokens.py"]
        subprocess.run([*script, model, os.environ["TEXT"], self.tokens], check=True)
        np.save(self.tokens, np.load(self.tokens)[: 100 * self.context])
        words = [f"--init={model}", f"--tokens={self.tokens}", "--ranks=3", "--tensor=3"]
        before = validation_loss(self.succeeds(*words, "--steps=0"))
        self.check_close("before", before, self.reference_loss(model), 1e-3)
        tuned = self.scratch / "tuned"
        after = validation_loss(
            self.succeeds(*words, "--steps=5", "--batch=2", f"--export={tuned}")
        )
        self.assertLess(after, before - 0.02)
        self.check_close("after", after, self.reference_loss(tuned), 1e-3)

    def test_smollm2_trains_on_all_three_axes_and_resumes_on_one_rank(self):
        model = snapshot_download("HuggingFaceTB/SmolLM2-135M")
        script = [sys.executable, "examples/llama/make_tokens.py"]
        subprocess.run([*script, model, os.environ["TEXT"], self.tokens], check=True)
        np.save(self.tokens, np.load(self.tokens)[: 40 * self.context])
        words = [f"--init={model}", f"--tokens={self.tokens}", "--batch=4"]
        words.append(f"--checkpoint={self.scratch / 'run'}")
        mesh = ["--ranks=12", "--tensor=3", "--pipeline=2", "--sharding=zero1"]
        staged, tuned = self.scratch / "staged", self.scratch / "tuned"
        first = validation_loss(self.succeeds(*words, *mesh, "--steps=2", f"--export={staged}"))
        self.assertLess(first, self.reference_loss(model) - 0.01)
        self.check_close("12 ranks", first, self.reference_loss(staged), 1e-3)
        output = self.succeeds(*words, "--ranks=1", "--steps=3", f"--export={tuned}")
        self.assertIn("resumed from step 2", output)
        self.check_close("resumed", validation_loss(output), self.reference_loss(tuned), 1e-3)


if __name__ == "__main__":
    unittest.main()
