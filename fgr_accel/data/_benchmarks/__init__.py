"""The data sets that are known by name. Each has a file here with its `Benchmark` record, and a line in this list."""

from fgr_accel.data._benchmarks import (
    camelyon17,
    cifar,
    civilcomments,
    fmow,
    iwildcam,
    mnist,
    office_home,
    pacs,
    poverty,
    tiny_imagenet,
)

_RECORDS = (
    cifar.CIFAR_10,
    cifar.CIFAR_100,
    tiny_imagenet.TINY_IMAGENET,
    camelyon17.CAMELYON17,
    iwildcam.IWILDCAM,
    fmow.FMOW,
    civilcomments.CIVILCOMMENTS,
    poverty.POVERTY,
    mnist.MNIST,
    office_home.OFFICE_HOME,
    pacs.PACS,
)
BENCHMARKS = {benchmark.name: benchmark for benchmark in _RECORDS}
