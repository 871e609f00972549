"""What a file would need consent for, as far as its manifest alone can say."""

from kerchive.introspection.formulas.stored import Formulas
from kerchive.snapshot.manifest import Manifest
from kerchive.snapshot.records import STAND_INS, Code, Import, Symbol, references, values_of
from kerchive.snapshot.trust_requirements import RISKY_LAYERS, TrustRequirements


def survey(manifest: Manifest) -> TrustRequirements:
    """What `load` would ask for. It needs no Keras."""
    needs = TrustRequirements()
    if manifest.architecture is None:
        return needs
    records = manifest.architecture.records
    formulas, pending, seen = Formulas(records), [manifest.architecture.root], set()
    while pending:
        if (index := pending.pop()) in seen:
            continue
        seen.add(index)
        record = records[index]
        if formula := formulas.at(record.code if isinstance(record, Symbol) else index):
            pending += formula.references()
        elif isinstance(record, Code):
            needs.add_code(f"{record.module}.{record.name}")
        elif isinstance(record, Import):
            needs.add_module(record.module, record.module)
        elif isinstance(record, Symbol):
            _add_symbol(needs, record)
        else:
            pending += references(*values_of(record))
    return needs


def _add_symbol(needs: TrustRequirements, symbol: Symbol) -> None:
    package = symbol.module.partition(".")[0]
    if package not in ("keras", "tensorflow") and symbol.module != STAND_INS:
        needs.add_symbol(symbol, importable=symbol.module != "__main__")
    elif symbol.name in RISKY_LAYERS:
        needs.add_code(symbol.label, RISKY_LAYERS[symbol.name])
