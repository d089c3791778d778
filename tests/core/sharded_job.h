// One rank of a sharded job in miniature. A side stream gathers each layer's weights ahead, and another
// reduces its gradients behind. Every kernel touches its blocks, so the simulator sees any race.
#pragma once

#include <vector>

#include "card.h"
#include "driver/error.h"

namespace lowtide::testing {

class ShardedJob {
 public:
  // Sizes are multiples of `unit`, and the live peak is about 100 of them.
  ShardedJob(Card& card, size_t unit) : card_(card), unit_(unit) {}

  // `tokens` scales the activations.
  void step(size_t tokens = 8) {
    std::vector<Span> saved;
    lowtide_sim_order(0, gather_, nullptr);
    Span weights = gather();
    for (int layer = 0; layer < kLayers; ++layer) {
      multiply(copy_out(weights), tokens);
      weights = gather();  // It runs beside the products, since the host is ahead.
      saved.push_back(compute(tokens * unit_ / 2));
    }
    const Span logits = compute(3 * tokens * unit_);
    free(compute(3 * tokens * unit_));
    free(logits);

    std::vector<Span> shards;
    for (Span reducing; !saved.empty(); saved.pop_back()) {
      const Span copy = copy_out(weights);
      if (saved.size() > 1) weights = gather();
      multiply(copy, tokens);
      lowtide_sim_order(0, nullptr, reduce_);
      free(reducing);
      reducing = compute(24 * unit_);
      lowtide_sim_order(0, reduce_, nullptr);
      shards.push_back(compute(5 * unit_, reduce_));
      touch(reducing, reduce_, /*writes=*/false);
      free(saved.back());
      if (saved.size() == 1) lowtide_sim_order(0, nullptr, reduce_), free(reducing);
    }
    free(compute(60 * unit_));
    for (const Span shard : shards) touch(shard, nullptr, /*writes=*/false);
    lowtide_sim_order(0, reduce_, nullptr);
    for (const Span shard : shards) free(shard);
  }

  // On the main stream alone, with other sizes. Returns a block that outlives it.
  Span evaluate() {
    const Span batch = compute(7 * unit_);
    for (int layer = 0; layer < kLayers; ++layer) free(compute(33 * unit_));
    return batch;
  }
  void free(Span block) { card_->free(block.begin); }

  size_t failures() const { return failures_; }

 private:
  static constexpr int kLayers = 8;
  static constexpr double kBytesASecond = 5e11;

  void touch(Span block, StreamHandle stream, bool writes) {
    lowtide_sim_work(0, stream, 10e-6, static_cast<double>(block.size) / kBytesASecond);
    if (block.begin != Address::kNull)
      lowtide_sim_touch(0, stream, pointer_to(block.begin), block.size, writes);
  }

  Span compute(size_t bytes, StreamHandle stream = nullptr) {
    Span block{Address::kNull, bytes};
    try {
      block.begin = card_->allocate({bytes, stream}).address;
    } catch (const DriverError&) {  // NOLINT(bugprone-empty-catch): it is counted
    }
    failures_ += block.begin == Address::kNull ? 1 : 0;
    touch(block, stream, /*writes=*/true);
    return block;
  }

  Span gather() { return compute(12 * unit_, gather_); }

  Span copy_out(Span weights) {
    lowtide_sim_order(0, nullptr, gather_);
    const Span copy = compute(weights.size);
    touch(weights, nullptr, /*writes=*/false);
    lowtide_sim_order(0, gather_, nullptr);
    free(weights);
    return copy;
  }

  void multiply(Span copy, size_t tokens) {
    for (int product = 0; product < 4; ++product) free(compute(2 * tokens * unit_));
    free(copy);
  }

  Card& card_;
  const size_t unit_;
  StreamHandle gather_ = new_stream();
  StreamHandle reduce_ = new_stream();
  size_t failures_ = 0;
};

}  // namespace lowtide::testing
