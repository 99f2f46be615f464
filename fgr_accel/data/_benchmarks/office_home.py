"""Office-Home: 65 classes in four domains, as <domain>/<class>/<image>."""

from fgr_accel.data._benchmarks._common import Benchmark, write_domain_folders

OFFICE_HOME = Benchmark(
    name="office_home",
    folder="OfficeHomeDataset_10072016",
    source="https://www.hemanthdv.org/officeHomeDataset.html",
    hub="flwrlabs/office-home",
    write_miniature=lambda folder: write_domain_folders(folder, ["Art", "Clipart", "Product", "Real World"], each=5),
)
