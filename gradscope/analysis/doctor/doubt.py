"""`guess`: what other commands refuse to guess is a finding, and the only one."""

import os

from gradscope.analysis.clauses import seen_and_advice
from gradscope.analysis.doctor.finding import Finding
from gradscope.base.errors import Doubt
from gradscope.base.options import Model, Options
from gradscope.run.options import as_json, meaning
from gradscope.store import Stored, Writer
from gradscope.store.result import sources


def as_result(doubt: Doubt, model: Model, data: object, options: Options) -> Stored:
    files = {"model": model, "data": data}
    attrs: dict[str, object] = {"command": "doctor", "options": as_json(meaning(options))}
    attrs |= {
        role: str(path) for role, path in files.items() if isinstance(path, str | os.PathLike)
    }
    seen, advice = seen_and_advice(doubt.message)
    finding = Finding("guess", "error", ["the model and its data"], seen, advice)
    with Writer(
        options["output"], rows=0, attrs=attrs, protect=sources(attrs), force=options["force"]
    ) as writer:
        writer.record("findings", [finding.record(None)])
        writer.note("Nothing else was examined, as every other finding would rest on that guess.")
        return writer.commit()
