"""What was asked for and not obtained. Remarks are kept on the function, so that they survive a dump."""

from dataclasses import astuple, dataclass

from tvm import tirx

from tirlower.ir.annotations import REMARKS


@dataclass(frozen=True)
class Remark:
    origin: str  # the pass or schedule that declined
    what: str
    why: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.origin}: {self.what}, because {self.why}. {self.remedy}."


def remarks_of(func: tirx.PrimFunc) -> list[Remark]:
    return [Remark(*map(str, fields)) for fields in func.attrs.get(REMARKS, [])]


def with_remarks(func: tirx.PrimFunc, remarks: list[Remark]) -> tirx.PrimFunc:
    if not remarks:
        return func
    distinct = dict.fromkeys(remarks_of(func) + remarks)
    return func.with_attr(REMARKS, [list(astuple(remark)) for remark in distinct])
