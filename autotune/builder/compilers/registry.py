"""The list of compilers."""

from autotune.builder.compilers.dfc.compiler import Dfc
from autotune.builder.compilers.preview import PreviewCompiler
from autotune.builder.config.flags import Options
from autotune.builder.context import Compiler

DFC: Compiler = Dfc()
PREVIEW: Compiler = PreviewCompiler()
COMPILERS = {compiler.name: compiler for compiler in (DFC, PREVIEW)}


def chosen_compiler(options: Options) -> Compiler:
    return PREVIEW if options.preview else DFC
