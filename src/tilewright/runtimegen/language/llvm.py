"""Writes a runtime as LLVM IR text."""

from collections.abc import Sequence

from tilewright.codegen.llvm import Writer, llvm_type
from tilewright.runtimegen.language import ops
from tilewright.runtimegen.language.code import Runtime
from tilewright.vector import ir
from tilewright.vector.ir import POINTER, Function, Instruction, Module, Type, Value
from tilewright.vector.verifier import verify


def write_runtime(runtime: Runtime) -> str:
    shared: dict[str, str] = {}
    texts = []
    for function in runtime.functions.values():
        verify(function)
        texts.append(_RoutineWriter(runtime.functions, shared).function(function))
    return "\n\n".join([*texts, "\n".join(shared.values())]) + "\n"


class _RoutineWriter(Writer):
    def __init__(self, module: Module, shared: dict[str, str]) -> None:
        super().__init__(module, shared)
        self._loop_ends: list[str] = []

    def attributes(self, function: Function) -> str:
        # The runtime uses none of the model's CPU features, so it can report that one is missing.
        return "nounwind " + (function.attributes or '"target-features"=""')

    def instruction(self, instruction: Instruction) -> None:
        if not isinstance(instruction.op, ops.Repeat):
            return super().instruction(instruction)
        top, end = self.fresh("repeat"), self.fresh("done")
        self._loop_ends.append(end)
        self.put(f"br label %{top}")
        self.begin(top)
        self.block(instruction.blocks[0])
        self.put(f"br label %{top}")
        return self.begin(self._loop_ends.pop())

    def perform(self, op: ir.Op, operands: Sequence[Value]) -> None:
        typed = [self.typed(x) for x in operands]
        match op:
            case ops.BreakIf():
                stay = self.fresh("stay")
                self.put(f"br {typed[0]}, label %{self._loop_ends[-1]}, label %{stay}")
                self.begin(stay)
            case ops.LeaveIf():
                leave, stay = self.fresh("leave"), self.fresh("stay")
                self.put(f"br {typed[0]}, label %{leave}, label %{stay}")
                self.begin(leave)
                self.put("ret void")
                self.begin(stay)
            case ops.AtomicStore(order):
                self.put(f"store atomic {typed[1]}, {typed[0]} {order}, align 8")
            case _:
                super().perform(op, operands)

    def compute(self, op: ir.Op, operands: Sequence[Value], result: Type) -> str:
        type, typed = llvm_type(result), ", ".join(map(self.typed, operands))
        types = [llvm_type(x.type) for x in operands]
        match op:
            case ops.AtomicLoad(order):
                return self.let(f"load atomic {type}, {typed} {order}, align 8")
            case ops.AtomicUpdate(name, order):
                return self.let(f"atomicrmw {name} {typed} {order}")
            case ops.CompareSwap(order):
                outcome = self.let(f"cmpxchg {typed} {order} monotonic")
                return self.let(f"extractvalue {{ i64, i1 }} {outcome}, 1")
            case ops.AddressCast():
                name = "inttoptr" if result == POINTER else "ptrtoint"
                return self.let(f"{name} {typed} to {type}")
            case ops.ReserveBytes():
                return self.let(f"alloca i8, {typed}, align 16")
            case ops.AddressOfImport(name, is_weak):
                linkage = "extern_weak" if is_weak else "external"
                self.shared[f"@{name}"] = f"@{name} = {linkage} global i8"
                return f"@{name}"
            case ops.AddressOfGlobal(name, nbytes, per_thread):
                kind = "thread_local global" if per_thread else "global"
                zeros = f"[{nbytes} x i8] zeroinitializer, align {8 if per_thread else 128}"
                self.shared[f"@{name}"] = f"@{name} = internal {kind} {zeros}"
                if per_thread:
                    return self.call(result, "@llvm.threadlocal.address.p0", [("ptr", f"@{name}")])
                return f"@{name}"
            case ops.CallVariadic(name, fixed):
                parameters = ", ".join([*types[:fixed], "..."])
                self.shared[f"@{name}"] = f"declare {type} @{name}({parameters})"
                return self.let(f"call {type} ({parameters}) @{name}({typed})")
            case ops.CallMachineCode(name, code, convention):
                escaped = "".join(f"\\{byte:02X}" for byte in code)
                self.shared[f"@{name}"] = (
                    f"define internal {convention} {type} @{name}({', '.join(types)}) "
                    f'naked noinline optnone nounwind prologue [{len(code)} x i8] c"{escaped}" '
                    "{ unreachable }"
                )
                return self.let(f"call {convention} {type} @{name}({typed})")
        return super().compute(op, operands, result)
