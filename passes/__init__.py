"""The lowering passes, one to a file."""

from tirlower.passes.base import Fact, LoweringPass
from tirlower.passes.lower_resident_ctas import HoistResidentCtas
from tirlower.passes.record_signature import RecordSignature
from tirlower.passes.skip_empty_launches import SkipEmptyLaunches
from tirlower.passes.split_host_device import SplitHostDevice

__all__ = [
    "Fact",
    "HoistResidentCtas",
    "LoweringPass",
    "RecordSignature",
    "SkipEmptyLaunches",
    "SplitHostDevice",
]
