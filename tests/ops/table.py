"""The op table: one record for each public function or distinct use of one.

Every suite that checks ops is driven from `RECORDS`, so a new op needs only a record in one of the
modules in `records/`.
"""

import pkgutil
from importlib import import_module

from tests.ops import records

RECORDS = [
    record
    for module in pkgutil.iter_modules(records.__path__)
    for record in import_module(f"{records.__name__}.{module.name}").RECORDS
]
