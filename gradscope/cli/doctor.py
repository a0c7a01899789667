import click

from gradscope.cli.options import command
from gradscope.cli.running import run


@command("doctor")
def doctor(**options: object) -> None:
    """Find out why a model does not train.

    Looks for NaNs, missing, zero, vanishing and exploding gradients, dead and saturated units, a
    loss that does not fit the last layer, unscaled inputs and outlying examples. Exits with 1 if
    a finding is an error. Writes <model>.doctor.h5.

    \b
    Examples:
      gradscope doctor model.keras data.npz
      gradscope doctor --sample 256 --json
    """
    result = run("doctor", options)
    serious = [finding for finding in result.records["findings"] if finding["severity"] != "note"]
    if options["quiet"] and not options["json"]:
        from gradscope.base.text import Terminal
        from gradscope.views.findings import headline

        for finding in serious:
            Terminal(stderr=True).print(headline(finding))
    if any(finding["severity"] == "error" for finding in serious):
        click.get_current_context().exit(1)
