"""Fitting on 50,000 × 1,000 float32 scores, beside the peers, and the cost of applying CORD.

python benchmarks/calibrator_speed.py
"""

from common import clock, over_confident
from peers import from_probmetrics, from_scikit_learn

from fgr_accel import calibrators, metrics
from fgr_accel._core.text import markdown_table

logits, labels = over_confident()
probs, label_array = logits.softmax(1).numpy(), labels.numpy()
contests = [
    ("temperature", calibrators.TemperatureScaling, [from_scikit_learn, from_probmetrics]),
    ("structured_vector", calibrators.StructuredVectorScaling, [from_probmetrics]),
    ("isotonic", calibrators.Isotonic, [from_scikit_learn]),
]
table = []
for name, kind, peers in contests:
    own, calibrator = clock(lambda kind=kind: kind().fit(logits, labels))
    table.append(
        [name, "fgr-accel", f"{metrics.nll(calibrator(logits), labels, from_logits=True):.5f}", f"{own:.2f} s", ""]
    )
    for peer in peers:
        seconds, predict = clock(lambda peer=peer, name=name: peer(name, probs, label_array))
        cells = [f"{metrics.nll(predict(probs), labels):.5f}", f"{seconds:.2f} s", f"{seconds / own:.1f}×"]
        table.append(["", peer.__name__.removeprefix("from_").replace("_", "-"), *cells])
print(markdown_table(["Fit", "Library", "NLL on its rows", "Time", "Over ours"], table, 2), flush=True)

cord = calibrators.CORD(calibrators.StructuredVectorScaling()).fit(logits, labels)
softmax, base, wrapped = (clock(lambda f=f: f(logits))[0] for f in (lambda z: z.softmax(1), cord.base, cord))
print(f"\nOne softmax takes {softmax:.3f} s, the base {base:.3f} s, and CORD {wrapped:.3f} s:", end=" ")
print(f"{(wrapped - base) / softmax:.1f} softmax passes on top.")
