#include "process/neighbours.h"

#include <link.h>

#include <cstdlib>

#include "base/failures.h"
#include "base/text.h"
#include "sharing/sharing.h"

namespace lowtide {

struct Neighbours::Library {
  std::string_view name;
  bool Surroundings::*need;
  std::vector<std::string_view> modules = {};
  std::vector<std::string_view> files = {};  // how their names begin
  bool (*applies)() = nullptr;

  static const std::vector<Library>& all();
};

namespace {

bool is_switched_on(const char* variable) {
  const char* value = std::getenv(variable);
  return value != nullptr && lowered(value).find_first_of("1yt") == 0;
}

// Counts every load, so it never falls.
uint64_t count_loads() {
  uint64_t loads = 0;
  dl_iterate_phdr([](dl_phdr_info* object, size_t,
                     void* to) { return *static_cast<uint64_t*>(to) = object->dlpi_adds, 1; },
                  &loads);
  return loads;
}

std::vector<std::string> loaded_files() {
  std::vector<std::string> names;
  dl_iterate_phdr(
      [](dl_phdr_info* object, size_t, void* to) {
        const std::string_view path = object->dlpi_name;
        succeeds([&] {
          static_cast<std::vector<std::string>*>(to)->emplace_back(path.substr(path.rfind('/') + 1));
        });
        return 0;
      },
      &names);
  return names;
}

}  // namespace

// Each sign is one that only a program which uses the library gives. NVIDIA's containers load libucp with
// PyTorch, and vLLM imports the rest of Mooncake whenever it is installed.
const std::vector<Neighbours::Library>& Neighbours::Library::all() {
  constexpr auto kTakesHandles = &Surroundings::takes_handles;
  constexpr auto kTakesPoolHandles = &Surroundings::takes_pool_handles;
  constexpr auto kCaptures = &Surroundings::captures_unseen;
  static const auto* const libraries = new std::vector<Library>{
      {"UCX", kTakesHandles, {"ucp", "ucxx"}, {"libuct_cuda"}},
      {"NIXL", kTakesHandles, {"nixl", "nixl_cu12._api", "nixl_cu13._api"}, {"libnixl."}},
      {"Mooncake",
       kTakesHandles,
       {"mooncake.engine", "mooncake.store", "mooncake.tent"},
       {"libtransfer_engine"}},
      // It imports NIXL only once the cache that it will register has been allocated.
      {"SGLang", kTakesHandles, {"sglang.srt.managers.scheduler"}},
      // Its unpickler refuses the name that a handle which only Lowtide can open comes with.
      {"SGLang", kTakesHandles, {"sglang"}, {}, [] { return !sharing::descriptors_may_be_taken(); }},
      // Their all-reduce takes handles of the tensors that a graph captures.
      {"SGLang", kTakesPoolHandles, {"sglang"}},
      {"vLLM", kTakesPoolHandles, {"vllm"}},
      {"NCCL",
       kTakesPoolHandles,
       {},
       {"libtorch_cuda"},
       [] { return is_switched_on("NCCL_GRAPH_REGISTER"); }},
      {"torch_memory_saver", kTakesPoolHandles, {}, {"torch_memory_saver_hook_mode_preload"}},
      {"torch_memory_saver",
       kTakesHandles,
       {},
       {"torch_memory_saver_hook_mode_preload"},
       [] { return is_switched_on("TMS_INIT_ENABLE"); }},
      {"NCCL's hook that registers every segment",
       kTakesHandles,
       {},
       {"libtorch_cuda"},
       [] {
         return is_switched_on("TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK") ||
                is_switched_on("NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK");
       }},
      {"XLA", kCaptures, {}, {"xla_cuda_plugin"}},
      {"CuPy", kCaptures, {"cupy"}},
      {"Warp", kCaptures, {"warp"}},
      {"TensorRT", kCaptures, {"tensorrt"}, {"libnvinfer."}},
  };
  return *libraries;
}

std::vector<std::string_view> Neighbours::modules() {
  std::vector<std::string_view> names;
  for (const Library& library : Library::all())
    names.insert(names.end(), library.modules.begin(), library.modules.end());
  return names;
}

bool Neighbours::admit(const Library& library) {
  if (library.applies != nullptr && !library.applies()) return false;
  surroundings_.*library.need = true;
  return seen_.insert(&library).second;
}

bool Neighbours::note_import(std::string_view module) {
  bool is_new = false;
  for (const Library& library : Library::all())
    is_new |= std::ranges::count(library.modules, module) > 0 && admit(library);
  return is_new;
}

bool Neighbours::look() {
  if (const uint64_t loads = count_loads(); std::exchange(objects_loaded_, loads) == loads) return false;
  const std::vector<std::string> names = loaded_files();
  const auto is_loaded = [&](std::string_view start) {
    return std::ranges::any_of(names, [&](const std::string& name) { return name.starts_with(start); });
  };
  bool is_new = false;
  for (const Library& library : Library::all())
    is_new |= std::ranges::any_of(library.files, is_loaded) && admit(library);
  return is_new;
}

void Neighbours::announce(const Options& options, size_t mapped) {
  if (!has_settings_) return;
  const auto say_once = [&](std::string_view topic, const std::string& message) {
    if (announced_.insert(topic).second) warn(message);
  };
  const std::optional<bool> expandable = surroundings_.torch.expandable;
  const bool could_map = options.mode != Mode::kFixed;
  if (could_map && expandable == false) {
    say_once("setting",
             "while PyTorch's expandable_segments is False, new tensors get plain segments, which cannot be "
             "defragmented.");
  }
  for (const Library* library : seen_) {
    const std::string name(library->name);
    if (library->need == &Surroundings::takes_handles && could_map && !expandable) {
      say_once(
          "handles",
          name +
              " takes handles of memory, so new tensors get plain segments, which cannot be defragmented. " +
              (mapped == 0 ? "If it is given no tensor, set expandable_segments:True."
                           : "Earlier ones stay in " + format_bytes(mapped) +
                                 " of mapped memory. If it is given those, load it before they are made."));
    } else if (library->need == &Surroundings::captures_unseen) {
      say_once("captures", name +
                               " may capture streams that Lowtide cannot see, so idle memory is reclaimed "
                               "only by empty_cache() "
                               "and when the card is full.");
    }
  }
}

}  // namespace lowtide
