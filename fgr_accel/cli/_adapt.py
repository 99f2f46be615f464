"""`fgr-accel adapt`."""

from argparse import Namespace

from fgr_accel.cli._inputs import check_out, open_data, open_traffic, save_and_say
from fgr_accel.deployment import adapt


def run_adapt(arguments: Namespace) -> None:
    model, reference, traffic, labelled = open_traffic(arguments)
    check_out(arguments.out, model)
    old_images = None
    if arguments.reference_data is not None:
        old_images = open_data(arguments.reference_data, model, arguments, is_main_data=False, keep_calibrated=True)
    adapted = adapt(
        model,
        reference,
        traffic,
        keep_predictions=arguments.keep_predictions,
        labelled=labelled,
        prior_shift=arguments.prior_shift,
        foldable=bool(arguments.fold),
        old_images=old_images,
    )
    save_and_say(adapted, arguments.out, arguments, arguments.fold)
