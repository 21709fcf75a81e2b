"""Join ELF objects into one, as `ld -r` does: there may be no linker here for their processor."""

from __future__ import annotations

import struct
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field, replace

_FILE = struct.Struct("<40sQ4xHHHHHH")  # all up to the section table's offset, and then sizes
_SECTION = struct.Struct("<IIQQQQIIQQ")
_SYMBOL = struct.Struct("<IBBHQQ")
_RELOCATION = struct.Struct("<QIIq")
_PROGBITS, _SYMTAB, _STRTAB, _RELA, _NOBITS = 1, 2, 3, 4, 8
_ALLOCATED, _ACCESS, _LINKS_SECTION = 2, 7, 0x40  # leaving out the flags that merge constants
_LOCAL, _GLOBAL = 0, 1
_SECTION_SYMBOL = 3


@dataclass(eq=False)
class _Section:
    name: str
    kind: int
    flags: int = 0
    data: bytes = b""
    alignment: int = 1
    link: int = 0
    info: int = 0
    entry_size: int = 0
    relocations: list[tuple[int, int, _Symbol, int]] = field(default_factory=list)

    def append(self, other: _Section) -> int:
        """Return where the other's data starts."""
        start = len(self.data) + -len(self.data) % other.alignment
        self.data = self.data.ljust(start, b"\0") + other.data
        self.alignment = max(self.alignment, other.alignment)
        return start


@dataclass(eq=False)
class _Symbol:
    name: str = ""
    binding: int = _LOCAL
    kind: int = 0
    section: _Section | None = None
    value: int = 0
    size: int = 0


class Linker:
    """Sections of one name are joined, and relocations are passed on for the final link."""

    def __init__(self, objects: Iterable[bytes]) -> None:
        # Without this note, a linker makes the stack executable.
        self._sections = {".note.GNU-stack": _Section(".note.GNU-stack", _PROGBITS)}
        self._locals: list[_Symbol] = []
        self._globals: dict[str, _Symbol] = {}
        for code in objects:
            self._identity = _FILE.unpack_from(code)[0]
            self._add(list(_read_sections(code)))

    def _add(self, sections: list[_Section]) -> None:
        places = {}
        for number, part in enumerate(sections):
            if part.flags & _ALLOCATED:
                empty = _Section(part.name, part.kind, part.flags & _ACCESS)
                joined = self._sections.setdefault(part.name, empty)
                places[number] = joined, joined.append(part)

        [table] = (section for section in sections if section.kind == _SYMTAB)
        symbols = []
        for name_at, info, _, number, value, size in _SYMBOL.iter_unpack(table.data):
            name, binding, kind = _string(sections[table.link].data, name_at), info >> 4, info & 15
            symbol = _Symbol(name, binding)
            if binding != _LOCAL:
                symbol = self._globals.setdefault(name, symbol)
            elif number in places:
                self._locals.append(symbol)
            if number in places and not symbol.section:
                symbol.section, start = places[number]
                symbol.value, symbol.size = start + value, size
                symbol.kind = 0 if kind == _SECTION_SYMBOL else kind  # it is now inside a section
            symbols.append(symbol)

        for part in sections:
            if part.kind == _RELA and part.info in places:
                joined, start = places[part.info]
                for offset, kind, number, addend in _RELOCATION.iter_unpack(part.data):
                    joined.relocations.append((start + offset, kind, symbols[number], addend))

    def write(self, public: Container[str]) -> bytes:
        """Other objects see only these symbols, and the weak ones, of which a program keeps one."""
        for name, symbol in self._globals.items():
            if symbol.section and symbol.binding == _GLOBAL and name not in public:
                symbol.binding = _LOCAL
        symbols = [_Symbol(), *self._locals, *self._globals.values()]
        symbols.sort(key=lambda symbol: symbol.binding != _LOCAL)
        indices = {symbol: index for index, symbol in enumerate(symbols)}

        names = _Section(".strtab", _STRTAB, data=b"\0")
        local_count = sum(symbol.binding == _LOCAL for symbol in symbols)
        table = _Section(".symtab", _SYMTAB, 0, b"", 8, 1, local_count, _SYMBOL.size)
        sections = [_Section("", 0), names, table, *self._sections.values()]

        def intern(name: str) -> int:
            return names.append(replace(names, data=f"{name}\0".encode())) if name else 0

        for symbol in symbols:
            number = sections.index(symbol.section) if symbol.section else 0
            info, extent = symbol.binding << 4 | symbol.kind, (symbol.value, symbol.size)
            table.data += _SYMBOL.pack(intern(symbol.name), info, 0, number, *extent)
        for section in filter(lambda section: section.relocations, self._sections.values()):
            data = b"".join(
                _RELOCATION.pack(offset, kind, indices[symbol], addend)
                for offset, kind, symbol, addend in section.relocations
            )
            links = sections.index(table), sections.index(section), _RELOCATION.size
            sections.append(
                _Section(f".rela{section.name}", _RELA, _LINKS_SECTION, data, 8, *links)
            )

        file, headers = _Section("", 0, data=bytes(_FILE.size)), bytes(_SECTION.size)
        for name_at, x in [(intern(section.name), section) for section in sections[1:]]:
            place = file.append(x), len(x.data), x.link, x.info, x.alignment, x.entry_size
            headers += _SECTION.pack(name_at, x.kind, x.flags, 0, *place)
        start = file.append(_Section("", 0, data=headers, alignment=8))
        sizes = _FILE.size, 0, 0, _SECTION.size, len(sections), sections.index(names)
        return _FILE.pack(self._identity, start, *sizes) + file.data[_FILE.size :]


def _read_sections(code: bytes) -> Iterator[_Section]:
    _, start, *_, count, names_index = _FILE.unpack_from(code)
    headers = list(_SECTION.iter_unpack(code[start : start + count * _SECTION.size]))
    names = code[headers[names_index][4] :]
    for name_at, kind, flags, _, offset, size, link, info, alignment, _ in headers:
        data = bytes(size) if kind == _NOBITS else code[offset : offset + size]
        yield _Section(_string(names, name_at), kind, flags, data, alignment or 1, link, info)


def _string(table: bytes, start: int) -> str:
    return table[start : table.index(b"\0", start)].decode()
