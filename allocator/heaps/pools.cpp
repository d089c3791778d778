#include "heaps/pools.h"

#include <algorithm>
#include <string>

namespace lowtide {
namespace {

std::string describe(PoolId id) {
  return "memory pool (" + std::to_string(id.first) + ", " + std::to_string(id.second) + ")";
}

}  // namespace

Pool& Pools::use(PoolId id) {
  if (id == PoolId{})
    throw Error("The " + describe(id) + " is the device's ordinary memory, not a private pool.");
  auto known = pools_.find(id);
  if (known == pools_.end()) known = pools_.emplace(id, std::make_shared<Pool>(Pool{.id = id})).first;
  ++known->second->uses;
  return *known->second;
}

void Pools::use_mem_pool(PoolId id, const std::shared_ptr<SegmentSource>& source) {
  const bool is_new = !pools_.contains(id);
  if (!is_new && source != nullptr)
    throw Error("A memory pool that already exists cannot be given an allocator.");
  Pool& pool = use(id);
  if (!is_new) return;
  pool.is_mem_pool = true;
  pool.source = source;
}

const std::shared_ptr<Pool>& Pools::at(PoolId id) const {
  const auto known = pools_.find(id);
  if (known == pools_.end()) throw Error("There is no " + describe(id) + " on this device.");
  return known->second;
}

std::set<StreamId> Pools::release(PoolId id, Epoch now) {
  Pool& pool = *at(id);
  if (pool.uses == 0) throw Error("The " + describe(id) + " was released more often than it was used.");
  if (--pool.uses > 0) return {};
  pool.unused_since = now;
  pool.lends_when_out_of_memory = false;
  for (const StreamId stream : pool.captured_on) anchored_.erase(anchored_.find(stream));
  return std::exchange(pool.captured_on, {});
}

void Pools::set_lends(PoolId id, bool lends) {
  if (lends || pools_.contains(id)) at(id)->lends_when_out_of_memory = lends;
}

void Pools::anchor(Pool& pool, StreamId stream) {
  if (pool.captured_on.insert(stream).second) anchored_.insert(stream);
}

void Pools::begin_scope(PoolId id, Filter filter, std::optional<StreamHandle> capturing) {
  // The words "already recording to mempool_id" are PyTorch's, and its tests look for them.
  if (std::any_of(scopes_.begin(), scopes_.end(), [&](const Scope& scope) { return scope.pool == id; })) {
    throw Error("beginAllocateToPool: already recording to mempool_id, the " + describe(id));
  }
  scopes_.reserve(scopes_.size() + 1);
  Pool& pool = use(id);
  if (capturing) anchor(pool, identify(*capturing));
  scopes_.push_back({id, std::move(filter), capturing.has_value()});
}

bool Pools::end_scope(PoolId id) {
  const auto newest =
      std::find_if(scopes_.rbegin(), scopes_.rend(), [&](const Scope& scope) { return scope.pool == id; });
  if (newest == scopes_.rend())
    throw Error("endAllocatePool: not currently recording to mempool_id, the " + describe(id));
  const bool was_capture = newest->is_capture;
  scopes_.erase(std::next(newest).base());
  return was_capture;
}

std::shared_ptr<Pool> Pools::route(StreamHandle stream) {
  const auto found = std::find_if(scopes_.rbegin(), scopes_.rend(),
                                  [&](const Scope& scope) { return scope.filter(stream); });
  if (found == scopes_.rend()) return nullptr;
  if (found->is_capture) anchor(*at(found->pool), identify(stream));  // It may have joined the capture.
  return at(found->pool);
}

}  // namespace lowtide
