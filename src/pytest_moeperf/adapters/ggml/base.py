"""What all of ggml's kernels share: the build that is loaded, and the call of a graph."""

from pytest_moeperf import UNKNOWN, Call, Kernel, ggml_build

from .library import BASE, Ggml, cpu_backends, folder, shared_ggml


class GgmlKernel(Kernel):
    install = f"build llama.cpp, and set {ggml_build.FOLDER_VARIABLE} to its build/bin"

    @property
    def ggml(self) -> Ggml:
        return shared_ggml(self.threads)

    def why_missing(self) -> str | None:
        return None if (folder() / BASE).exists() and cpu_backends() else f"no ggml is in {folder()}"

    def library_files(self) -> tuple[str, ...]:
        return (str(self.ggml.file),)

    def version(self) -> str:
        return str(self.ggml.version().decode())

    def commit(self) -> str:
        return str(self.ggml.commit().decode()).removeprefix(UNKNOWN)

    def build(self) -> str:
        return self.ggml.instruction_set()

    def call_of(self, graph: int, kept: list[object]) -> Call:
        compute, backend = self.ggml.backend_graph_compute, self.ggml.backend

        # The graph holds bare addresses, so the call holds what lies there.
        def call(_kept: object = kept) -> None:
            if status := compute(backend, graph):
                raise RuntimeError(f"ggml_backend_graph_compute gave status {status}")

        return call
