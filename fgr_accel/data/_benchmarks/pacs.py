"""PACS: seven classes in four domains, as <domain>/<class>/<image>."""

from fgr_accel.data._benchmarks._common import Benchmark, write_domain_folders

PACS = Benchmark(
    name="pacs",
    folder="PACS",
    source="https://huggingface.co/datasets/flwrlabs/pacs",
    hub="flwrlabs/pacs",
    write_miniature=lambda folder: write_domain_folders(
        folder, ["art_painting", "cartoon", "photo", "sketch"], each=50
    ),
)
