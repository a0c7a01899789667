"""The registry of rules. It goes by exact layer type, because a subclass may override `call`."""

from typing import Any

from gradscope.engine.rules import convolution, dense, embedding, normalization, recurrent
from gradscope.engine.rules.base import Rule
from gradscope.models.dialect import plain_type

RULES: dict[str, Rule] = {
    **dense.RULES,
    **convolution.RULES,
    **embedding.RULES,
    **normalization.RULES,
    **recurrent.RULES,
}


def rule_for(layer: Any) -> Rule | None:
    rule = RULES.get(plain_type(layer) or "")
    return rule if rule and rule.applies(layer) else None
