"""A healthy fine-tune with Hugging Face's Trainer, on a model that needs no download."""

import tempfile

import transformers as hf

config = hf.DistilBertConfig(vocab_size=100, n_layers=1, dim=64, hidden_dim=128, n_heads=2)
rows = [{"input_ids": [1 + row % 2] * 32, "labels": row % 2} for row in range(400)]
with tempfile.TemporaryDirectory() as out:
    arguments = hf.TrainingArguments(
        out, max_steps=75, save_steps=15, report_to="none", use_cpu=True, disable_tqdm=True
    )
    model = hf.DistilBertForSequenceClassification(config)
    print("trained", hf.Trainer(model, arguments, train_dataset=rows).train().global_step)
