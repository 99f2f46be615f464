"""The data sets that are known by name. Each has a `Benchmark` record in a file here, and a place in this list."""

from fgr_accel.data._benchmarks.cifar import CIFAR_10, CIFAR_100
from fgr_accel.data._benchmarks.domainbed import BLOOD_CELLS, MNIST, OFFICE_31, OFFICE_HOME, PACS
from fgr_accel.data._benchmarks.tiny_imagenet import TINY_IMAGENET
from fgr_accel.data._benchmarks.wilds import CAMELYON17, CIVILCOMMENTS, FMOW, IWILDCAM, POVERTY

_ALL = (
    *(CIFAR_10, CIFAR_100, TINY_IMAGENET),
    *(CAMELYON17, IWILDCAM, FMOW, CIVILCOMMENTS, POVERTY),
    *(MNIST, OFFICE_HOME, PACS, OFFICE_31, BLOOD_CELLS),
)
BENCHMARKS = {benchmark.name: benchmark for benchmark in _ALL}
