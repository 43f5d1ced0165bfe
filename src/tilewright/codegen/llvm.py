"""Writes legalized vector IR as LLVM IR text. Nothing here sets a fast-math flag."""

import struct
from collections.abc import Sequence
from functools import cache

import numpy as np

from tilewright.ir.dtypes import BOOL, F16, F32, F64, FLOATS, I32, SIGNED, U32, DType, is_bf16
from tilewright.vector import ir
from tilewright.vector.ir import ADDRESS, Block, Function, Instruction, Module, Type, Value

_SCALARS = {BOOL: "i1", F16: "half", F32: "float", F64: "double", ADDRESS: "ptr"}
_FLOAT_INTRINSICS = {"abs": "fabs", "round": "roundeven"} | {
    name: name for name in ("fma", "sqrt", "floor", "ceil")
}


@cache
def llvm_type(type: Type) -> str:
    """bf16 is held as its bits."""
    scalar = _SCALARS.get(type.dtype, f"i{8 * type.dtype.itemsize}")
    if not type.shape:
        return scalar
    return f"<{'vscale x ' * type.scalable}{type.shape[0]} x {scalar}>"


ANY_ADDRESS = "align 1"
"""Inputs are read in place, and weights mapped from a file may start at any byte."""


@cache
def _suffix(type: Type) -> str:
    """How an overloaded intrinsic names a type."""
    names = {BOOL: "i1", F16: "f16", F32: "f32", F64: "f64", ADDRESS: "p0"}
    scalar = names.get(type.dtype, f"i{8 * type.dtype.itemsize}")
    return f"{'nx' * type.scalable}v{type.shape[0]}{scalar}" if type.shape else scalar


def _literal(value: float, type: Type) -> str:
    if type.dtype == ADDRESS:
        return "null"
    if type.dtype == BOOL:
        text = "true" if value else "false"
    elif type.dtype in (F32, F64):
        text = "0x" + struct.pack(">d", value).hex()
    elif type.dtype in FLOATS:
        bits = int(np.array(value, type.dtype).view(f"u{type.dtype.itemsize}"))
        text = f"0xH{bits:04X}" if type.dtype == F16 else str(bits)
    else:
        text = str(value)
    return f"splat ({llvm_type(Type(type.dtype))} {text})" if type.shape else text


def _lanes(numbers: Sequence[int], scalar: str) -> str:
    return f"<{', '.join(f'{scalar} {number}' for number in numbers)}>"


def write_llvm(module: Module) -> str:
    shared: dict[str, str] = {}
    functions = [Writer(module, shared).function(function) for function in module.values()]
    return "\n\n".join([*functions, "\n".join(shared.values())]) + "\n"


class Writer:
    """Writes one function. `shared` collects the declarations and constants that it needs."""

    def __init__(self, module: Module, shared: dict[str, str]) -> None:
        self.module, self.shared = module, shared
        self.names: dict[Value, str] = {}
        self.lines: list[str] = []
        self.label = "start"
        self.count = 0

    def function(self, function: Function) -> str:
        body = function.body
        parameters = ", ".join(f"{llvm_type(x.type)} {self.define(x)}" for x in body.arguments)
        self.block(body)
        result = llvm_type(body.results[0].type) if body.results else "void"
        self.put(f"ret {self.typed(body.results[0])}" if body.results else "ret void")
        linkage = "" if function.exported else "internal "
        attributes = self.attributes(function)
        header = f"define {linkage}{result} @{function.name}({parameters}) {attributes} {{\nstart:"
        return "\n".join([header, *self.lines, "}"])

    def attributes(self, function: Function) -> str:
        if function.support:
            self.shared[function.support] = function.support
        return f"nounwind noinline{' optnone' * function.cold} {function.attributes}".rstrip()

    def fresh(self, prefix: str) -> str:
        self.count += 1
        return f"{prefix}{self.count}"

    def define(self, value: Value) -> str:
        self.names[value] = self.fresh("%v")
        return self.names[value]

    def name(self, value: Value) -> str:
        if value.constant is not None and value not in self.names:
            self.names[value] = _literal(value.constant, value.type)
        return self.names[value]

    def typed(self, value: Value) -> str:
        return f"{llvm_type(value.type)} {self.names.get(value) or self.name(value)}"

    def put(self, line: str) -> None:
        self.lines.append(f"  {line}")

    def let(self, expression: str) -> str:
        self.count += 1
        name = f"%v{self.count}"
        self.lines.append(f"  {name} = {expression}")
        return name

    def begin(self, label: str) -> None:
        self.lines.append(f"{label}:")
        self.label = label

    def call(self, result: Type | None, callee: str, arguments: Sequence[tuple[str, str]]) -> str:
        """Calls a function, and declares it if it is not the module's. Gives the result's name."""
        returned = llvm_type(result) if result else "void"
        if callee.startswith("@") and callee[1:] not in self.module:
            types = ", ".join(type for type, _ in arguments)
            self.shared.setdefault(callee, f"declare {returned} {callee}({types})")
        text = f"call {returned} {callee}({', '.join(map(' '.join, arguments))})"
        if result:
            return self.let(text)
        self.put(text)
        return ""

    def arguments(self, values: Sequence[Value]) -> list[tuple[str, str]]:
        return [(llvm_type(value.type), self.name(value)) for value in values]

    def true_to_type(self, value: Value) -> tuple[str, str]:
        """An argument for an instruction that multiplies bf16, and so wants more than its bits."""
        type = llvm_type(value.type)
        if not is_bf16(value.dtype):
            return type, self.name(value)
        type = type.replace("i16", "bfloat")
        return type, self.let(f"bitcast {self.typed(value)} to {type}")

    def block(self, block: Block) -> None:
        for instruction in block.instructions:
            self.instruction(instruction)

    def instruction(self, instruction: Instruction) -> None:
        if isinstance(instruction.op, ir.For):
            self.loop(instruction)
        elif isinstance(instruction.op, ir.If):
            self.branch(instruction)
        elif instruction.results:
            (result,) = instruction.results
            self.names[result] = self.compute(instruction.op, instruction.operands, result.type)
        else:
            self.perform(instruction.op, instruction.operands)

    def merge(self, results: Sequence[Value], *cases: tuple[Sequence[Value], str]) -> None:
        for i, result in enumerate(results):
            incoming = ", ".join(f"[{self.name(values[i])}, %{label}]" for values, label in cases)
            self.names[result] = self.let(f"phi {llvm_type(result.type)} {incoming}")

    def loop(self, instruction: Instruction) -> None:
        """Tested once before the body and then at its end, so that a trip takes one branch."""
        start, stop, step, *initial = instruction.operands
        (body,) = instruction.blocks
        before, top, after = self.label, self.fresh("loop"), self.fresh("done")
        if start.constant is not None and stop.constant is not None:
            enter = _literal(start.constant < stop.constant, Type(BOOL))
        else:
            enter = self.let(f"icmp slt {self.typed(start)}, {self.name(stop)}")
        self.put(f"br i1 {enter}, label %{top}, label %{after}")
        self.begin(top)
        phis_at = len(self.lines)
        names = [self.define(argument) for argument in body.arguments]
        self.block(body)
        counter = self.let(f"add nsw i64 {names[0]}, {self.name(step)}")
        again = self.let(f"icmp slt i64 {counter}, {self.name(stop)}")
        self.put(f"br i1 {again}, label %{top}, label %{after}")
        following = [counter, *map(self.name, body.results)]
        bottom = self.label
        self.lines[phis_at:phis_at] = [
            f"  {name} = phi {llvm_type(x.type)} [{self.name(x)}, %{before}], [{new}, %{bottom}]"
            for name, x, new in zip(names, [start, *initial], following, strict=True)
        ]
        self.begin(after)
        self.merge(instruction.results, (initial, before), (body.results, bottom))

    def branch(self, instruction: Instruction) -> None:
        labels, after = [self.fresh("then"), self.fresh("else")], self.fresh("join")
        self.put(
            f"br {self.typed(instruction.operands[0])}, label %{labels[0]}, label %{labels[1]}"
        )
        cases = []
        for label, block in zip(labels, instruction.blocks, strict=True):
            self.begin(label)
            self.block(block)
            self.put(f"br label %{after}")
            cases.append((block.results, self.label))
        self.begin(after)
        self.merge(instruction.results, *cases)

    def perform(self, op: ir.Op, operands: Sequence[Value]) -> None:
        match op:
            case ir.Store():
                value, address, *mask = operands
                if mask or address.type.shape:
                    kind = "scatter" if address.type.shape else "store"
                    name = f"@llvm.masked.{kind}.{_suffix(value.type)}.{_suffix(address.type)}"
                    arguments = [*self.arguments([value]), *self.masked(address, mask, value.type)]
                    self.call(None, name, arguments)
                else:
                    alignment = value.dtype.itemsize
                    self.put(f"store {self.typed(value)}, {self.typed(address)}, align {alignment}")
            case ir.Prefetch():
                for_reading_into_l2 = [("i32", "0"), ("i32", "2"), ("i32", "1")]
                self.call(None, "@llvm.prefetch.p0", self.arguments(operands) + for_reading_into_l2)
            case ir.Fence(registers):
                constraints = ",".join([*[registers] * len(operands), "~{memory}"])
                self.call(None, f'asm sideeffect "", "{constraints}"', self.arguments(operands))
            case ir.OnTile(name):
                self.call(None, f"@{name}", [self.true_to_type(x) for x in operands])
            case ir.Call():
                self.invoke(op, operands, None)
            case ir.ReturnIf():
                leave, stay = self.fresh("leave"), self.fresh("stay")
                self.put(f"br {self.typed(operands[0])}, label %{leave}, label %{stay}")
                self.begin(leave)
                self.put(f"ret {self.typed(operands[1])}")
                self.begin(stay)
            case _:
                raise NotImplementedError(op)

    def masked(self, address: Value, mask: Sequence[Value], data: Type) -> list[tuple[str, str]]:
        active = self.name(mask[0]) if mask else _literal(True, data.of(BOOL))
        pointer = f"{ANY_ADDRESS} {self.name(address)}"
        return [(llvm_type(address.type), pointer), (llvm_type(data.of(BOOL)), active)]

    def invoke(self, op: ir.Call, operands: Sequence[Value], result: Type | None) -> str:
        if op.name:
            return self.call(result, f"@{op.name}", self.arguments(operands))
        return self.call(result, self.name(operands[0]), self.arguments(operands[1:]))

    def compute(self, op: ir.Op, operands: Sequence[Value], result: Type) -> str:
        """Writes an instruction that has one result, and gives that result's name."""
        if isinstance(op, ir.Arith):
            return self.arith(op.name, operands)
        type, typed = llvm_type(result), [self.typed(x) for x in operands]
        match op:  # The commonest come first.
            case ir.Offset():
                return self.let(f"getelementptr i8, {', '.join(typed)}")
            case ir.Load() if len(operands) == 1 and not operands[0].type.shape:
                return self.let(f"load {type}, {typed[0]}, {ANY_ADDRESS}")
            case ir.Compare(name):
                return self.compare(name, *operands)
            case ir.MathCall(name):
                return self.math_call(name, operands, result)
            case ir.Select():
                return self.let(f"select {', '.join(typed)}")
            case ir.Convert():
                return self.convert(operands[0], result)
            case ir.Bitcast() if llvm_type(operands[0].type) == type:
                return self.name(operands[0])
            case ir.Bitcast():
                return self.let(f"bitcast {typed[0]} to {type}")
            case ir.Splat():
                first = self.let(f"insertelement {type} poison, {typed[0]}, i64 0")
                zeros = f"{llvm_type(result.of(I32))} zeroinitializer"
                return self.let(f"shufflevector {type} {first}, {type} poison, {zeros}")
            case ir.Step():
                return _lanes(range(result.shape[0]), "i64")
            case ir.VectorScale():
                return self.call(result, "@llvm.vscale.i64", [])
            case ir.FirstLanes():
                name = f"@llvm.get.active.lane.mask.{_suffix(result)}.i64"
                return self.call(result, name, [("i64", "0"), *self.arguments(operands)])
            case ir.Part(start):
                name = f"@llvm.vector.extract.{_suffix(result)}.{_suffix(operands[0].type)}"
                return self.call(result, name, [*self.arguments(operands), ("i64", str(start))])
            case ir.Intrinsic(name):
                return self.call(result, f"@{name}", self.arguments(operands))
            case ir.Extract(lane):
                return self.let(f"extractelement {typed[0]}, i64 {lane}")
            case ir.Shuffle(lanes):
                order = f"{llvm_type(result.of(I32))} {_lanes(lanes, 'i32')}"
                return self.let(f"shufflevector {typed[0]}, {typed[1]}, {order}")
            case ir.AnyLane():
                name = f"@llvm.vector.reduce.or.{_suffix(operands[0].type)}"
                return self.call(result, name, self.arguments(operands))
            case ir.AddressOf(name):
                if name not in self.module:
                    self.shared.setdefault(f"@{name}", f"declare void @{name}()")
                return f"@{name}"
            case ir.Text(text):
                return self.data("text", text.encode(errors="replace") + b"\0")
            case ir.Data(content):
                return self.data("data", content, f", align {64 if len(content) >= 64 else 8}")
            case ir.Reserve(nbytes, alignment):
                return self.let(f"alloca [{nbytes} x i8], align {alignment}")
            case ir.Load():
                address, *mask = operands
                kind = "gather" if address.type.shape else "load"
                name = f"@llvm.masked.{kind}.{_suffix(result)}.{_suffix(address.type)}"
                arguments = [*self.masked(address, mask, result), (type, "zeroinitializer")]
                return self.call(result, name, arguments)
            case ir.Call():
                return self.invoke(op, operands, result)
        raise NotImplementedError(op)

    def data(self, kind: str, content: bytes, alignment: str = "") -> str:
        name, type = f"@{kind}.{len(self.shared)}", f"[{len(content)} x i8]"
        escaped = "\\" * bool(content) + content.hex("\\")
        self.shared[name] = f'{name} = private constant {type} c"{escaped}"{alignment}'
        return name

    def arith(self, name: str, operands: Sequence[Value]) -> str:
        first, last = operands[0], operands[-1]
        type, is_float = first.type, first.dtype in FLOATS

        def intrinsic(name: str, *extra: tuple[str, str]) -> str:
            return self.call(
                type, f"@llvm.{name}.{_suffix(type)}", [*self.arguments(operands), *extra]
            )

        if is_float and name in _FLOAT_INTRINSICS:
            return intrinsic(_FLOAT_INTRINSICS[name])
        match name:
            case "min" | "max" if is_float:
                wins = self.compare("lt", *(operands if name == "min" else operands[::-1]))
                choices = f"{self.typed(first)}, {self.typed(last)}"
                return self.let(f"select {llvm_type(type.of(BOOL))} {wins}, {choices}")
            case "min" | "max":
                return intrinsic(_sign(first.dtype) + name)
            case "abs":
                return (
                    intrinsic("abs", ("i1", "false")) if first.dtype in SIGNED else self.name(first)
                )
            case "neg" if is_float:
                return self.let(f"fneg {self.typed(first)}")
            case "neg":
                return self.let(f"sub {llvm_type(type)} zeroinitializer, {self.name(first)}")
            case _ if is_float:
                name = "f" + name
            case "div" | "rem":
                name = _sign(first.dtype) + name
            case "shr":
                name = "ashr" if first.dtype in SIGNED else "lshr"
        return self.let(f"{name} {self.typed(first)}, {self.name(last)}")

    def compare(self, name: str, a: Value, b: Value) -> str:
        if a.dtype in FLOATS:
            test = "fcmp une" if name == "ne" else f"fcmp o{name}"
        else:
            test = f"icmp {name}" if name in ("eq", "ne") else f"icmp {_sign(a.dtype)}{name}"
        return self.let(f"{test} {self.typed(a)}, {self.name(b)}")

    def convert(self, value: Value, result: Type) -> str:
        old, new, type = value.dtype, result.dtype, llvm_type(result)
        if is_bf16(old):
            bits = result.of(U32)
            wide = self.let(f"zext {self.typed(value)} to {llvm_type(bits)}")
            high = self.let(f"shl {llvm_type(bits)} {wide}, {_literal(16, bits)}")
            return self.let(f"bitcast {llvm_type(bits)} {high} to {type}")
        if llvm_type(value.type) == type:
            return self.name(value)
        widens = old == BOOL or old.itemsize < new.itemsize
        if old in FLOATS:
            name = f"fpto{_sign(new)}i" if new not in FLOATS else "fpext" if widens else "fptrunc"
        elif new in FLOATS:
            name = f"{_sign(old)}itofp"
        else:
            name = "trunc" if not widens else "sext" if old in SIGNED else "zext"
        return self.let(f"{name} {self.typed(value)} to {type}")

    def math_call(self, name: str, operands: Sequence[Value], result: Type) -> str:
        scalar = Type(result.dtype)
        callee = f"@{name}{'f' if result.dtype == F32 else ''}"
        if not result.shape:
            return self.call(scalar, callee, self.arguments(operands))
        vector, element = "poison", llvm_type(scalar)
        for lane in range(result.shape[0]):
            lanes = [self.let(f"extractelement {self.typed(x)}, i64 {lane}") for x in operands]
            value = self.call(scalar, callee, [(element, x) for x in lanes])
            vector = self.let(
                f"insertelement {llvm_type(result)} {vector}, {element} {value}, i64 {lane}"
            )
        return vector


def _sign(dtype: DType) -> str:
    return "s" if dtype in SIGNED else "u"
