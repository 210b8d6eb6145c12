"""Compile Relax models: `tvm.compile(mod, target, relax_pipeline=tirlower.relax.pipeline())`."""

from tvm.relax import register_pipeline

from tirlower.relax.compiler import build, pipeline
from tirlower.relax.model import Model

__all__ = ["Model", "build", "pipeline"]

register_pipeline("tirlower")(pipeline)
