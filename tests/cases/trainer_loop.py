"""A healthy fine-tune with Hugging Face's Trainer, with three evaluations and three checkpoints."""

import tempfile
import time

import torch
import transformers as hf

import timers

STEPS, EVERY = 120, 40


class Trainer(hf.Trainer):
    def compute_loss(self, model, *arguments, **options):
        with timers.timed("forward" if model.training else "unused"):
            return super().compute_loss(model, *arguments, **options)

    def evaluate(self, *arguments, **options):
        with timers.timed("evaluation"):
            return super().evaluate(*arguments, **options)


class Clock(hf.TrainerCallback):
    def on_pre_optimizer_step(self, *_, **__):
        timers.end_step()
        self.began = time.perf_counter()

    def on_optimizer_step(self, *_, **__):
        timers.add("optimizer", time.perf_counter() - self.began)


def rows(count):
    return [{"input_ids": torch.randint(1000, (64,)), "labels": row % 2} for row in range(count)]


config = hf.BertConfig(
    vocab_size=1000,
    hidden_size=192,
    num_hidden_layers=2,
    num_attention_heads=4,
    intermediate_size=768,
)
with tempfile.TemporaryDirectory() as out:
    arguments = hf.TrainingArguments(
        out,
        max_steps=STEPS,
        gradient_accumulation_steps=2,
        eval_strategy="steps",
        eval_steps=EVERY,
        save_steps=EVERY,
        report_to="none",
        use_cpu=True,
        disable_tqdm=True,
    )
    model = hf.BertForSequenceClassification(config)
    trainer = Trainer(model, arguments, None, rows(800), rows(160), callbacks=[Clock()])
    trainer.accelerator.backward = timers.timed("backward")(trainer.accelerator.backward)
    trainer.train()
timers.parts.pop("unused")
timers.counts.update(evaluations=STEPS // EVERY, checkpoints=STEPS // EVERY)
timers.tell()
