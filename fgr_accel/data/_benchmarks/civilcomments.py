"""CivilComments of WILDS. It is text, so only its own experiment reads it."""

from pathlib import Path

import numpy as np
import pandas as pd

from fgr_accel.data._benchmarks._common import Benchmark, read_table, wilds_source
from fgr_accel.data._images import Images, Parts

IDENTITIES = ("male", "female", "LGBTQ", "christian", "muslim", "other_religions", "black", "white")


def read_civilcomments(folder: Path) -> Parts:
    """The 16 groups, identity × label, overlap. A row's domain is the rarest identity that it mentions, if any."""
    table = read_table(folder / "all_data_with_identities.csv", ["comment_text", "split", "toxicity", *IDENTITIES])
    toxic, mentions = (
        table[key].replace("", "0").astype(float).to_numpy() >= 0.5 for key in ("toxicity", list(IDENTITIES))
    )
    rarest = np.where(mentions, mentions[table.split == "train"].sum(0), np.inf).argmin(1)
    domains = np.where(mentions.any(1), np.array(IDENTITIES)[rarest], "none")
    groups = np.hstack([mentions & toxic[:, None], mentions & ~toxic[:, None]])
    whole = Images(table.comment_text.tolist(), np.arange(len(table)), toxic.astype(np.int64), domains, groups)
    roles = {"train": "train", "val": "validation", "test": "test"}
    parts = {role: whole.subset((table.split == name).to_numpy()) for name, role in roles.items()}
    return parts, ["non-toxic", "toxic"]


def _write_miniature(folder: Path) -> None:
    from transformers import BertTokenizer, DistilBertConfig, DistilBertForSequenceClassification

    rows = []
    for index, split in enumerate(["train", "train", "val", "test"] * 24):
        toxic, mentioned = index // 4 % 2, (index // 8 % 3, index // 8 % 2)
        text = f'a "{("kind", "rude")[toxic]}",\ncomment'
        rows.append([text, split, 0.1 + 0.4 * toxic, *(0.5 * (place in mentioned) for place in range(8))])
    pd.DataFrame(rows, columns=["comment_text", "split", "toxicity", *IDENTITIES]).to_csv(
        folder / "all_data_with_identities.csv"
    )
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "kind", "rude", "comment"]
    BertTokenizer({word: index for index, word in enumerate(words)}, model_max_length=12).save_pretrained(
        folder / "model"
    )
    shape = DistilBertConfig(vocab_size=len(words), dim=8, hidden_dim=8, n_layers=1, n_heads=1)
    DistilBertForSequenceClassification(shape).save_pretrained(folder / "model")


CIVILCOMMENTS = Benchmark(
    name="civilcomments",
    folder="civilcomments_v1.0",
    source=wilds_source("civilcomments"),
    write_miniature=_write_miniature,
)
