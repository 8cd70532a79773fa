"""Guards the empty tables of hooks that one graph depends on, which Dynamo by default does not."""

from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._guards import TracingContext


def guard_empty_tables() -> None:
    if (context := TracingContext.try_get()) is None:
        return  # The back end was called directly.
    skipped = GuardBuilder.EMPTY_NN_MODULE_HOOKS_DICT
    guards = context.guards_context.dynamo_guards
    tables = [guard.originating_source for guard in guards if guard.create_fn is skipped]
    for_all = InstructionTranslator.current_tx().import_source("torch.nn.modules.module")
    tables += [AttrSource(for_all, f"_global_forward_{kind}") for kind in ("hooks", "pre_hooks")]
    install_guard(*(table.make_guard(GuardBuilder.SEQUENCE_LENGTH) for table in tables))
