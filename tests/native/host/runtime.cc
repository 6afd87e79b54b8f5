#include "host/runtime.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <list>
#include <memory>

#include "ffi/platforms/cpu_handlers.h"

struct XLA_FFI_Error {
  XLA_FFI_Error_Code code;
  std::string message;
};

namespace checks {
namespace {

// Between two pages that fault. The rest of its own pages holds a pattern that must survive.
class GuardedBuffer {
 public:
  GuardedBuffer(const Tensor& tensor, Guard guard, bool writable)
      : tensor_(tensor),
        bytes_(tensor.byte_count()),
        usable_((bytes_ + page_ - 1) / page_ * page_),
        pattern_(guard == Guard::kAfter ? 0xff : 0x7f) {
    void* mapped =
        mmap(nullptr, usable_ + 2 * page_, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    first_ = static_cast<unsigned char*>(mapped) + page_;
    if (mapped == MAP_FAILED) std::abort();
    protect(PROT_READ | PROT_WRITE);
    data_ = guard == Guard::kAfter ? first_ + usable_ - bytes_ : first_;
    std::fill_n(first_, usable_, pattern_);
    if (!writable) {
      std::ranges::copy(tensor.bytes, data_);
      protect(PROT_READ);
    }
  }
  GuardedBuffer(const GuardedBuffer&) = delete;
  ~GuardedBuffer() { munmap(first_ - page_, usable_ + 2 * page_); }

  void* data() const { return data_; }
  Tensor contents() const { return {tensor_.type, tensor_.shape, {data_, data_ + bytes_}}; }

  bool has_clean_margins() const {
    return std::count(first_, data_, pattern_) +
               std::count(data_ + bytes_, first_ + usable_, pattern_) ==
           usable_ - bytes_;
  }

 private:
  void protect(int access) {
    if (usable_ > 0 && mprotect(first_, usable_, access) != 0) std::abort();
  }

  const Tensor& tensor_;
  const Index page_ = sysconf(_SC_PAGESIZE), bytes_, usable_;
  const unsigned char pattern_;
  unsigned char *first_, *data_;
};

const XLA_FFI_Api* api() {
  static const XLA_FFI_Api table = [] {
    XLA_FFI_Api api = {};
    api.struct_size = XLA_FFI_Api_STRUCT_SIZE;
    api.XLA_FFI_Error_Create = [](XLA_FFI_Error_Create_Args* args) {
      const InHandler no(false);
      return new XLA_FFI_Error{args->errc, args->message};
    };
    api.XLA_FFI_ThreadPool_NumThreads = [](auto* args) -> XLA_FFI_Error* {
      *args->num_threads = reinterpret_cast<Pool*>(args->ctx)->size;
      return nullptr;
    };
    api.XLA_FFI_ThreadPool_Schedule = [](auto* args) -> XLA_FFI_Error* {
      reinterpret_cast<Pool*>(args->ctx)->schedule(args->task, args->data);
      return nullptr;
    };
    return api;
  }();
  return &table;
}

class CallFrame {
 public:
  // `place(tensor, is_result)` gives each buffer's address.
  CallFrame(const Request& request, auto place) {
    const auto buffer = [&](const Tensor& tensor, bool is_result) {
      return keep(XLA_FFI_Buffer{XLA_FFI_Buffer_STRUCT_SIZE, nullptr, tensor.type,
                                 place(tensor, is_result), tensor.rank(),
                                 keep(tensor.shape)->data()});
    };
    for (const Tensor& tensor : request.operands) args_.push_back(buffer(tensor, false));
    for (const Tensor& tensor : request.results) rets_.push_back(buffer(tensor, true));
    arg_types_.resize(args_.size(), XLA_FFI_ArgType_BUFFER);
    ret_types_.resize(rets_.size(), XLA_FFI_RetType_BUFFER);
    // XLA sorts them by name too.
    for (const auto& [name, value] : request.attributes) {
      names_.push_back(keep(XLA_FFI_ByteSpan{name.data(), name.size()}));
      std::visit([&](const auto& held) { add_attribute(held); }, value);
    }
    frame.struct_size = XLA_FFI_CallFrame_STRUCT_SIZE;
    frame.api = api();
    frame.stage = XLA_FFI_ExecutionStage_EXECUTE;
    frame.args = {XLA_FFI_Args_STRUCT_SIZE, nullptr, Index(args_.size()), arg_types_.data(),
                  args_.data()};
    frame.rets = {XLA_FFI_Rets_STRUCT_SIZE, nullptr, Index(rets_.size()), ret_types_.data(),
                  rets_.data()};
    frame.attrs = {XLA_FFI_Attrs_STRUCT_SIZE, nullptr,       Index(names_.size()),
                   attribute_types_.data(),   names_.data(), attributes_.data()};
  }

  XLA_FFI_CallFrame frame = {};

 private:
  template <class T>
  T* keep(T value) {
    return static_cast<T*>(kept_.emplace_back(std::make_shared<T>(value)).get());
  }

  template <class T>
  void add_attribute(const T& value) {
    using xla::ffi::internal::NativeTypeToCApiDataType;
    if constexpr (std::is_same_v<T, std::string>) {
      attribute_types_.push_back(XLA_FFI_AttrType_STRING);
      attributes_.push_back(keep(XLA_FFI_ByteSpan{value.data(), value.size()}));
    } else if constexpr (std::is_scalar_v<T>) {
      attribute_types_.push_back(XLA_FFI_AttrType_SCALAR);
      attributes_.push_back(keep(XLA_FFI_Scalar{NativeTypeToCApiDataType<T>(), keep(value)}));
    } else {
      const Type type = NativeTypeToCApiDataType<typename T::value_type>();
      attribute_types_.push_back(XLA_FFI_AttrType_ARRAY);
      attributes_.push_back(keep(XLA_FFI_Array{type, value.size(), keep(value)->data()}));
    }
  }

  std::vector<std::shared_ptr<void>> kept_;
  std::vector<void*> args_, rets_, attributes_;
  std::vector<XLA_FFI_ArgType> arg_types_;
  std::vector<XLA_FFI_RetType> ret_types_;
  std::vector<XLA_FFI_AttrType> attribute_types_;
  std::vector<XLA_FFI_ByteSpan*> names_;
};

}  // namespace

Outcome call(const Request& request, Pool& pool, Guard guard) {
  static const xdnn::Handlers handlers = xdnn::cpu_handlers();
  XLA_FFI_Handler* handler = handlers.at(std::string("jax_xpu_dnn_").append(request.target));
  std::list<GuardedBuffer> operands, results;
  CallFrame built(request, [&](const Tensor& tensor, bool is_result) {
    return (is_result ? results : operands).emplace_back(tensor, guard, is_result).data();
  });
  if (request.overwritten >= 0) {
    auto* const shared = static_cast<unsigned char*>(results.front().data());
    std::ranges::copy(request.operands[request.overwritten].bytes, shared);
    static_cast<XLA_FFI_Buffer*>(built.frame.args.args[request.overwritten])->data = shared;
  }
  built.frame.ctx = reinterpret_cast<XLA_FFI_ExecutionContext*>(&pool);
  const std::unique_ptr<XLA_FFI_Error> error((InHandler(true), handler(&built.frame)));
  Outcome outcome = {error ? error->code : XLA_FFI_Error_Code_OK, error ? error->message : "", {}};
  for (const GuardedBuffer& result : results) {
    if (!result.has_clean_margins())
      return {XLA_FFI_Error_Code_DATA_LOSS, "the handler wrote beside a result", {}};
    outcome.results.push_back(result.contents());
  }
  return outcome;
}

xdnn::PlanSummary plan(const Request& request) {
  using namespace xdnn;
  if (request.results[0].elements() == 0) return {""};
  const CallFrame built(request, [](const Tensor& tensor, bool) {
    return const_cast<unsigned char*>(tensor.bytes.data());
  });
  Call call = read_frame(ffi::RemainingArgs(&built.frame.args, 0),
                         ffi::RemainingRets(&built.frame.rets, 0), {&built.frame.attrs});
  static const Planners planners = cpu_planners();
  return planners.at(request.target)(call);
}

}  // namespace checks
