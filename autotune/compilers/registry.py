"""The list of compilers."""

from autotune.builder.compiler import Compiler
from autotune.compilers.dfc.compiler import Dfc
from autotune.compilers.preview.compiler import PreviewCompiler

DFC: Compiler = Dfc()
PREVIEW: Compiler = PreviewCompiler()
COMPILERS = {compiler.name: compiler for compiler in (DFC, PREVIEW)}
