"""What `inspect` returns."""

import json
from typing import Any

from tf_memsave._report import page, plots, tables
from tf_memsave._report.findings import Findings


class Report(Findings):
    __doc__ = Findings.__doc__

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2)

    def to_html(self) -> str:
        """A whole page that needs no other file. It has the plots if matplotlib is installed."""
        return page.document(self)

    def plot(self) -> Any:
        """A matplotlib figure of memory over the step, and of memory against compute."""
        return plots.figure(self)

    def __repr__(self) -> str:
        return tables.as_text(self)

    def _repr_html_(self) -> str:
        return page.fragment(self)
