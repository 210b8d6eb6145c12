"""The lowering passes, one to a file."""

from tirlower.passes.alias_epilogue_input import AliasEpilogueInput
from tirlower.passes.approximate_math import ApproximateMath
from tirlower.passes.base import Fact, LoweringPass
from tirlower.passes.defer_stores import DeferStores
from tirlower.passes.form_channels import FormChannels
from tirlower.passes.inject_proxy_fences import InjectProxyFences
from tirlower.passes.keep_grid_annotations import KeepGridAnnotations
from tirlower.passes.lower_resident_ctas import HoistResidentCtas
from tirlower.passes.lower_tiles import LowerTiles
from tirlower.passes.lower_to_ptx import LowerToPtx
from tirlower.passes.merge_shared_memory_allocations import MergeSharedMemoryAllocations
from tirlower.passes.multicast_loads import MulticastLoads
from tirlower.passes.persist_tiles import PersistTiles
from tirlower.passes.pipeline_loads import PipelineLoads
from tirlower.passes.pipeline_mmas import PipelineMmas
from tirlower.passes.pipeline_tma_stores import PipelineTmaStores
from tirlower.passes.recognize_tiles import RecognizeTiles
from tirlower.passes.record_signature import RecordSignature
from tirlower.passes.rotate_main_loops import RotateMainLoops
from tirlower.passes.skip_empty_launches import SkipEmptyLaunches
from tirlower.passes.specialize_warps import SpecializeWarps
from tirlower.passes.split_host_device import SplitHostDevice
from tirlower.passes.stagger_warpgroups import StaggerWarpgroups
from tirlower.passes.thread_sync import ThreadSync

__all__ = [
    "AliasEpilogueInput",
    "ApproximateMath",
    "DeferStores",
    "Fact",
    "FormChannels",
    "HoistResidentCtas",
    "InjectProxyFences",
    "KeepGridAnnotations",
    "LowerTiles",
    "LowerToPtx",
    "LoweringPass",
    "MergeSharedMemoryAllocations",
    "MulticastLoads",
    "PersistTiles",
    "PipelineLoads",
    "PipelineMmas",
    "PipelineTmaStores",
    "RecognizeTiles",
    "RecordSignature",
    "RotateMainLoops",
    "SkipEmptyLaunches",
    "SpecializeWarps",
    "SplitHostDevice",
    "StaggerWarpgroups",
    "ThreadSync",
]
