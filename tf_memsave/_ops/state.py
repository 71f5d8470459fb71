"""Ops that use variables or have other effects, and those of which only the shape is known."""

from tf_memsave._ops.record import (
    Record,
    Trait,
    as_spelled,
    copies_of_all,
    like_input,
)

_READS, _WRITES = Trait.READS_VARIABLE, Trait.WRITES_VARIABLE
RECORDS = {
    "Const Placeholder": Record(Trait.RESIDENT | Trait.XLA_IF_STATIC),
    "VarHandleOp": Record(Trait.RESIDENT),
    "ReadVariableOp": Record(Trait.RESIDENT | _READS),
    "VariableShape": Record(_READS),
    "ResourceGather": Record(_READS | Trait.USES_ROWS, shape=like_input(index=1)),
    "ResourceGatherNd": Record(_READS | Trait.USES_ROWS, shape=like_input(1, index=1)),
    "AssignAddVariableOp AssignSubVariableOp AssignVariableOp": Record(_WRITES),
    """ResourceScatterAdd ResourceScatterDiv ResourceScatterMax ResourceScatterMin
    ResourceScatterMul ResourceScatterNdAdd ResourceScatterNdMax ResourceScatterNdMin
    ResourceScatterNdSub ResourceScatterNdUpdate ResourceScatterSub
    ResourceScatterUpdate""": Record(_WRITES | Trait.USES_ROWS),
    "ResourceStridedSliceAssign": Record(_WRITES),
    "NoOp": Record(Trait.XLA_IF_STATIC),
    "Assert PrintV2": Record(Trait.EFFECT),
    "HashTableV2 LookupTableFindV2 LookupTableSizeV2 StatelessRandomGetAlg": Record(
        Trait.REPEATABLE
    ),
    "CudnnRNN CudnnRNNV3": Record(Trait.REPEATABLE_WITHOUT_DROPOUT),
    "InplaceAdd InplaceSub InplaceUpdate": Record(Trait.UNREPEATABLE, shape=like_input()),
    "PyFuncStateless": Record(Trait.UNREPEATABLE),
    """BesselI0e BesselI1e FakeQuantWithMinMaxArgs FakeQuantWithMinMaxVars LRN MatrixSquareRoot
    Ndtri ReverseSequence Snapshot TensorScatterSub TensorStridedSliceUpdate
    XlaDynamicUpdateSlice""": Record(shape=like_input(), scratch=copies_of_all),
    "Empty": Record(shape=as_spelled),
}
