"""Files as users save them. Each is compared with a plain .npy of the same values."""

import json
import shutil
import struct
import subprocess
from pathlib import Path

import h5py
import ml_dtypes
import numpy as np
import pytest
import scipy.io
import torch

X = np.arange(1, 13, dtype=np.float32).reshape(3, 4) / 8
Z = (X + 1j / X).astype(np.complex64)


def version_7_3(name, values, **attributes):
    with h5py.File(name, "w", userblock_size=512) as file:
        pairs = np.rec.fromarrays([values.real, values.imag], names="real,imag") if values.dtype.kind == "c" else values
        file.create_dataset("s/x", data=pairs.T).attrs.update({"MATLAB_class": np.bytes_("single"), **attributes})
    with Path(name).open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file")


def safetensors(name, values, **changes):
    entry = {"dtype": "BF16", "shape": values.shape, "data_offsets": [0, values.nbytes], **changes}
    header = json.dumps({"w": entry}).encode()
    Path(name).write_bytes(struct.pack("<Q", len(header)) + header + values.tobytes())


def npy(name, values):
    with Path(name).open("wb") as file:
        np.save(file, values)


def plain_hdf5(name):
    with h5py.File(name, "w") as file:
        file["group/x"] = X.astype(">f4")


SAVED = {
    "résultat 12:30.NPY": (X, lambda: npy("résultat 12:30.NPY", np.asfortranarray(X).astype(">f4"))),
    "b.npy": (X, lambda: np.save("b.npy", X.astype(ml_dtypes.bfloat16))),
    "a:b.npz:c:d": (X, lambda: np.savez_compressed("a:b.npz", **{"c:d": X, "other": Z})),
    "four.mat:x": (X, lambda: scipy.io.savemat("four.mat", {"x": X}, format="4")),
    "five.mat:s.inner.z": (Z, lambda: scipy.io.savemat("five.mat", {"s": {"inner": {"z": Z}, "note": "text"}})),
    "five.mat:row": (X[0], lambda: scipy.io.savemat("five.mat", {"row": X[0], "flags": X > 1}, do_compression=True)),
    "five.mat:flags": (X > 1, lambda: scipy.io.savemat("five.mat", {"flags": X > 1})),
    "new.MAT:s.x": (Z, lambda: version_7_3("new.MAT", Z)),
    "data.h5:/group/x": (X, lambda: plain_hdf5("data.h5")),
    "w.safetensors:w": (X, lambda: safetensors("w.safetensors", X.astype(ml_dtypes.bfloat16))),
    "w.pt": (X, lambda: torch.save(torch.tensor(X.T.copy()).bfloat16().T, "w.pt")),
    "dump.bin:>f4,3x4,F": (X, lambda: X.T.astype(">f4").tofile("dump.bin")),
}


@pytest.mark.parametrize("spelling", SAVED)
def test_file_gives_its_values(compare, spelling):
    values, save = SAVED[spelling]
    np.save("plain.npy", values)
    save()
    code, text, _ = compare("plain.npy", spelling)
    assert code == 0 and "equal in every element" in text, text


@pytest.mark.skipif(not shutil.which("octave"), reason="needs Octave")
def test_octaves_files(compare):
    program = "s.x = single(reshape(1:12, 4, 3)' / 8);"
    program += "for f = {'v6', 'v7', 'hdf5', 'text'}, save(['-' f{1}], [f{1} '.mat'], 's'); end"
    subprocess.run(["octave", "-q", "--eval", program], check=True, capture_output=True)
    np.save("plain.npy", X)
    for name in ("v6", "v7", "hdf5"):
        assert "equal in every element" in compare("plain.npy", f"{name}.mat:s.x")[1]
    assert "save('-v7'" in compare("plain.npy", "text.mat:s.x")[1]


def cut(name, save):
    save(name)
    Path(name).write_bytes(Path(name).read_bytes()[:-20])


def claiming(shape):
    with Path("huge.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f8", "fortran_order": False, "shape": shape})


def with_an_object():
    """A version 5 file with one variable of the opaque class, as MATLAB saves a gpuArray."""

    def element(kind, data):
        return struct.pack("<II", kind, len(data)) + data + bytes(-len(data) % 8)

    def head(kind):
        return element(6, struct.pack("<II", kind, 0))

    handle = element(14, head(13) + element(5, struct.pack("<ii", 1, 1)) + element(1, b"") + element(6, bytes(4)))
    names = b"".join(element(1, each) for each in (b"G", b"MCOS", b"gpuArray"))
    scipy.io.savemat("gpu.mat", {"x": X})
    Path("gpu.mat").write_bytes(Path("gpu.mat").read_bytes() + element(14, head(17) + names + handle))


BAD = {
    "missing.mat:C": ("no such file", lambda: None),
    "cut.npy": ("truncated", lambda: cut("cut.npy", lambda name: np.save(name, X))),
    "cut.npz:x": ("truncated", lambda: cut("cut.npz", lambda name: np.savez(name, x=X))),
    "cut.mat:x": ("truncated", lambda: cut("cut.mat", lambda name: scipy.io.savemat(name, {"x": X}))),
    "cut.pt": ("truncated", lambda: cut("cut.pt", lambda name: torch.save(torch.ones(3), name))),
    "run.npz:y": ("It holds x, z", lambda: np.savez("run.npz", x=X, z=Z)),
    "wide.npy": ("shapes do not match", lambda: np.save("wide.npy", np.ones((3, 5)))),
    "objects.npy": ("pickled", lambda: np.save("objects.npy", np.array([{}]))),
    "model.pt": ("pickled", lambda: torch.save(torch.nn.Linear(1, 1), "model.pt")),
    "huge.npy": ("the limit is 32 GiB", lambda: claiming((2**20, 2**20))),
    "huge.safetensors:w": ("limit", lambda: safetensors("huge.safetensors", X, shape=[2**40])),
    "table.csv": ("loses the very bits", lambda: np.savetxt("table.csv", X)),
    "gpu.mat:G": ("gather", with_an_object),
    "gpu73.mat:s.x": ("gather", lambda: version_7_3("gpu73.mat", X, MATLAB_object_decode=3)),
    "dump.bin:float32,3x5": ("48 bytes", lambda: X.tofile("dump.bin")),
    "empty.npy": ("empty", lambda: Path("empty.npy").touch()),
}


@pytest.mark.parametrize("spelling", BAD)
def test_bad_file_gets_one_clear_message(compare, spelling):
    words, save = BAD[spelling]
    np.save("plain.npy", X)
    save()
    code, text, report = compare("plain.npy", spelling)
    assert (code, report, text.count("\n")) == (2, None, 1) and words in text, text


def test_a_workspace_with_a_gpu_array_still_gives_its_other_arrays(compare):
    np.save("plain.npy", X)
    with_an_object()
    assert "equal in every element" in compare("plain.npy", "gpu.mat:x")[1]
