"""For each type of op, how it relates the axes of its tensors. A wrong rule is a wrong gradient."""

from typing import Any

from tf_memsave._analysis.rules import arithmetic, diagonals, draws, images, layout

RULES: dict[str, Any] = {
    **arithmetic.RULES,
    **layout.RULES,
    **diagonals.RULES,
    **images.RULES,
    **draws.RULES,
}
