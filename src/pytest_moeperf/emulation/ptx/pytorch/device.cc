// A CUDA device for a torch that has no GPU. Its memory is the host's, and torch's CPU code computes its operators.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <torch/library.h>

#include <map>

namespace {

const c10::Device CPU(c10::kCPU), GPU(c10::kCUDA, 0);
// torch's allocator for GPUs gives this alignment.
constexpr size_t ALIGNMENT = 512;
// An allocation lies between gaps of its own size, within these bounds, so that a stray access meets no other tensor.
constexpr size_t LEAST_GAP = 1 << 16, MOST_GAP = 1 << 24;
// These bytes are a NaN in every float type that has one, and -1 as an index.
constexpr int GARBAGE = 0xff;

struct Span { char *start, *end; };
std::mutex spans_lock;
// For each allocation, this has the part that a kernel may touch. Tensors are still freed after static objects are.
auto &spans = *new std::map<char *, Span>;
size_t allocated_bytes, peak_bytes, operator_count;
void (*report_gap)(const char *reason);

void release(void *allocation) {
    std::lock_guard<std::mutex> locked(spans_lock);
    spans.erase((char *)allocation);
    if (allocation) allocated_bytes -= *(size_t *)allocation;
    free(allocation);
}

struct Memory : c10::Allocator {
    c10::Device device;
    explicit Memory(c10::Device device) : device(device) {}

    c10::DataPtr allocate(size_t size) override {
        if (!size) return {nullptr, nullptr, release, device};
        size_t gap = std::clamp(size, LEAST_GAP, MOST_GAP) / ALIGNMENT * ALIGNMENT;
        void *allocation;
        TORCH_CHECK_WITH(OutOfMemoryError, !posix_memalign(&allocation, ALIGNMENT, gap + size + gap),
                         "the emulated GPU cannot allocate ", size, " bytes");
        char *start = (char *)memset((char *)allocation + gap, GARBAGE, size);
        std::lock_guard<std::mutex> locked(spans_lock);
        spans[(char *)allocation] = {start, start + size};
        // The size is kept in the gap, for `release`.
        allocated_bytes += *(size_t *)allocation = device.is_cuda() ? size : 0;
        peak_bytes = std::max(peak_bytes, allocated_bytes);
        return {start, allocation, release, device};
    }
    void copy_data(void *to, const void *from, size_t size) const override { memcpy(to, from, size); }
};
auto &gpu_memory = *new Memory(GPU), &pinned_memory = *new Memory(CPU);

Span *span_at(const void *address) {
    auto after = spans.upper_bound((char *)address);
    if (after == spans.begin()) return nullptr;
    Span &span = std::prev(after)->second;
    return address < span.end ? &span : nullptr;
}

// Each operation ends before the next one starts, so streams and events have nothing to do.
struct Guard : c10::impl::NoOpDeviceGuardImpl<c10::kCUDA> {
    c10::Device exchangeDevice(c10::Device device) const override { return setDevice(device), GPU; }
    c10::Device getDevice() const override { return GPU; }
    void setDevice(c10::Device device) const override {
        if (device.index() <= 0) return;
        std::string reason = c10::str("there is no ", device, ", since one GPU is emulated");
        report_gap(reason.c_str());
        TORCH_CHECK(false, reason);
    }
    c10::Stream getStream(c10::Device) const noexcept override { return c10::Stream(c10::Stream::DEFAULT, GPU); }
    c10::Stream getDefaultStream(c10::Device) const override { return getStream(GPU); }
    c10::Stream getNewStream(c10::Device, int) const override { return getStream(GPU); }
    c10::Stream exchangeStream(c10::Stream) const noexcept override { return getStream(GPU); }
    // Only newer releases of torch ask for this.
    void *getStreamNativeHandle(c10::Stream) const { return nullptr; }
    void record(void **, const c10::Stream &, c10::DeviceIndex, c10::EventFlag) const override {}
    void block(void *, const c10::Stream &) const override {}
    bool queryEvent(void *) const override { return true; }
    void synchronizeEvent(void *) const override {}
    void synchronizeDevice(c10::DeviceIndex) const override {}
};

struct Hooks : at::CUDAHooksInterface {
    void init() const override {}
    bool isBuilt() const override { return true; }
    bool isAvailable() const override { return true; }
    bool hasCUDA() const override { return true; }
    bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
    c10::DeviceIndex deviceCount() const override { return 1; }
    c10::DeviceIndex getCurrentDevice() const override { return 0; }
    at::Device getDeviceFromPtr(void *) const override { return GPU; }
    c10::Allocator *getCUDADeviceAllocator() const override { return &gpu_memory; }
    c10::Allocator *getPinnedMemoryAllocator() const override { return &pinned_memory; }
    bool isPinnedPtr(const void *address) const override {
        std::lock_guard<std::mutex> locked(spans_lock);
        return span_at(address);
    }
    const at::Generator &getDefaultGenerator(c10::DeviceIndex) const override { return at::detail::getDefaultCPUGenerator(); }
    at::Generator getNewGenerator(c10::DeviceIndex) const override { return at::detail::createCPUGenerator(); }
};

// torch has no way to change a tensor's device in place, but a derived class may name the field.
struct Relabel : c10::TensorImpl {
    static void to(c10::Device device, const at::Tensor &tensor) {
        c10::TensorImpl *impl = tensor.unsafeGetTensorImpl();
        impl->*&Relabel::device_opt_ = device;
        impl->_change_backend_component_keys(device);
        to(device, impl->unsafe_storage());
    }
    static void to(c10::Device device, const c10::Storage &storage) { storage.mutable_data_ptr().unsafe_set_device(device); }
};

// A value is an argument or a result of an operator, and may be a list.
template <class Visit> void for_tensors(const c10::IValue &value, Visit visit) {
    if (value.isTensor() && value.toTensor().defined()) visit(value.toTensor());
    if (value.isList())
        for (const c10::IValue &element : value.toListRef()) for_tensors(element, visit);
}

// While this lives, an operator's tensors on the GPU are called the CPU's.
struct Lent {
    std::vector<at::Tensor> tensors;
    std::vector<c10::Storage> storages;

    void take(const c10::IValue &argument) {
        if (argument.isStorage() && argument.toStorage().device().is_cuda()) take(argument.toStorage());
        for_tensors(argument, [&](const at::Tensor &tensor) {
            if (!tensor.is_cuda()) return;
            tensors.push_back(tensor);
            take(tensor.storage());
            Relabel::to(CPU, tensor);
        });
    }
    void take(const c10::Storage &storage) {
        storages.push_back(storage);
        Relabel::to(CPU, storage);
    }
    bool has(const c10::Storage &storage) const {
        return std::any_of(storages.begin(), storages.end(), [&](const c10::Storage &lent) { return lent.is_alias_of(storage); });
    }
    ~Lent() {
        for (const at::Tensor &tensor : tensors) Relabel::to(GPU, tensor);
        for (const c10::Storage &storage : storages) Relabel::to(GPU, storage);
    }
};

// As on a GPU, a single number and the indices of an indexing may be on the CPU.
void require_one_device(const c10::FunctionSchema &schema, c10::ArrayRef<c10::IValue> arguments) {
    for (size_t place = 0; place < arguments.size(); place++) {
        const std::string &name = schema.arguments()[place].name();
        if (name == "indices" && arguments[place].isList()) continue;
        for_tensors(arguments[place], [&](const at::Tensor &tensor) {
            TORCH_CHECK(!tensor.is_cpu() || !tensor.dim(), "Expected all tensors to be on the same device, but `", name, "` of ",
                        schema.name(), " is on cpu, and others are on cuda:0");
        });
    }
}

void move_to_gpu(const c10::Storage &storage, bool has_contents) {
    if (storage.data_ptr().get_deleter() == release) return;
    c10::DataPtr memory = gpu_memory.allocate(storage.nbytes());
    if (has_contents && storage.nbytes()) memcpy(memory.get(), storage.data(), storage.nbytes());
    storage.set_data_ptr_noswap(std::move(memory));
    storage.unsafeGetStorageImpl()->set_allocator(&gpu_memory);
}

bool gives_a_view(const c10::FunctionSchema &schema) {
    const c10::AliasInfo *alias = schema.returns().empty() ? nullptr : schema.returns()[0].alias_info();
    return (alias && !alias->isWrite()) || schema.name() == "aten::_unsafe_view";
}

void run_on_cpu(const c10::OperatorHandle &op, torch::jit::Stack *stack) {
    const c10::FunctionSchema &schema = op.schema();
    const std::string &name = schema.name();
    size_t first = stack->size() - schema.arguments().size();
    if (name == "aten::record_stream") return stack->resize(first);

    std::optional<c10::Device> target;
    for (auto argument = stack->begin() + first; argument < stack->end(); argument++) {
        if (!argument->isDevice()) continue;
        target = argument->toDevice();
        if (target->is_cuda()) Guard().setDevice(*target), *argument = CPU;
    }
    if (name == "aten::copy_") target = (*stack)[first].toTensor().device();
    if (!target) require_one_device(schema, c10::ArrayRef<c10::IValue>(*stack).slice(first));

    Lent lent;
    for (size_t place = first; place < stack->size(); place++) lent.take((*stack)[place]);
    at::AutoDispatchBelowADInplaceOrView below;
    op.callBoxed(stack);
    bool has_contents = name.rfind("aten::empty", 0) && name.rfind("aten::new_empty", 0);
    operator_count += has_contents && !gives_a_view(schema);
    if (target && !target->is_cuda()) return;
    for (size_t place = first; place < stack->size(); place++)
        for_tensors((*stack)[place], [&](const at::Tensor &result) {
            if (!lent.has(result.storage())) move_to_gpu(result.storage(), has_contents);
            Relabel::to(GPU, result);
        });
}

void run_or_report(const c10::OperatorHandle &op, torch::jit::Stack *stack) {
    try {
        run_on_cpu(op, stack);
    } catch (const c10::Error &error) {
        std::string reason = error.what_without_backtrace();
        // Some of the CPU's limits are plain errors, which only their words tell from a mistake in the arguments.
        bool is_limit = reason.find("CPU") != reason.npos && reason.find("support") != reason.npos;
        if (is_limit || dynamic_cast<const c10::NotImplementedError *>(&error))
            report_gap(c10::str("torch's CPU code cannot compute ", op.schema().name(), " for the GPU: ", reason).c_str());
        throw;
    }
}

}  // namespace

extern "C" void ptx_start_device(void (*report)(const char *)) {
    report_gap = report;
    c10::SetAllocator(c10::kCUDA, &gpu_memory, UINT8_MAX);
    c10::impl::DeviceGuardImplRegistrar(c10::kCUDA, new Guard);
    // torch makes its hooks once, as it is imported. Ours have no fields, so they fit in that place.
    new (const_cast<at::CUDAHooksInterface *>(&at::detail::getCUDAHooks())) Hooks;

    // A torch that was built for CUDA has kernels of its own, and warns when they are replaced.
    struct : c10::WarningHandler {
        void process(const c10::Warning &) override {}
    } silence;
    c10::WarningUtils::WarningHandlerGuard silenced(&silence);
    auto *library = new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, __FILE__, __LINE__);
    for (const c10::OperatorName &name : c10::Dispatcher::singleton().getAllOpNames()) {
        std::optional<c10::OperatorHandle> op = c10::Dispatcher::singleton().findSchema(name);
        if (!op || name.getNamespace() != "aten") continue;
        bool decomposes = op->hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd);
        if (!decomposes || op->hasKernelForDispatchKey(c10::DispatchKey::CUDA))
            library->impl(c10::toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<run_or_report>());
    }
}

// This writes as many spans as there is room for, and returns how many there are.
extern "C" size_t ptx_live_spans(Span *written, size_t room) {
    std::lock_guard<std::mutex> locked(spans_lock);
    for (auto span = spans.begin(); span != spans.end() && room; span++, room--) *written++ = span->second;
    return spans.size();
}

extern "C" void ptx_confine(char *start, char *end) {
    std::lock_guard<std::mutex> locked(spans_lock);
    std::prev(spans.upper_bound(start))->second = {start, end};
}

extern "C" size_t ptx_allocated_bytes() { return allocated_bytes; }
extern "C" size_t ptx_operator_count() { return operator_count; }
extern "C" size_t ptx_peak_bytes() { return peak_bytes; }
extern "C" void ptx_reset_peak() { peak_bytes = allocated_bytes; }
