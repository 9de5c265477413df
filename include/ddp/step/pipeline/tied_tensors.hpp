#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "ddp/detail/function_ref.hpp"
#include "ddp/detail/quoted.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/model/tensor_info.hpp"
#include "ddp/step/checks/checksums.hpp"
#include "ddp/step/context.hpp"
#include "ddp/step/optimizer/frozen_tensors.hpp"
#include "ddp/step/pipeline/messages.hpp"
#include "ddp/step/stage_pass.hpp"
#include "ddp/step/step_report.hpp"
#include "ddp/step/store/bucket_arrays.hpp"
#include "ddp/step/store/parameter_store.hpp"
#include "ddp/transport/mailbox.hpp"
#include "ddp/world/collective_error.hpp"

namespace ddp::detail {

/// Keeps the copies of each tensor that is marked `tied` bit-identical. They start with their
/// original's values, and get one sum of their gradients, so their updates are the same. All copies
/// have the same shards, and each rank looks after its own.
class TiedTensors {
 public:
  TiedTensors(const StepContext& context, ParameterStore& store, const FrozenTensors& frozen)
      : context_{context}, store_{&store}, frozen_{&frozen} {
    std::int64_t largest = 0;
    for (std::size_t index = 0; const TensorInfo& tensor : tensors()) {
      if (tensor.is_tied()) {
        Tie& tie = ties_[tensor.original];
        tie.copies.push_back(index);
        tie.holders.insert(tensor.holder.rank);
        if (tensor.is_held) tie.own.push_back(index);
        largest = std::max(largest, tensor.shape.size());
      }
      ++index;
    }
    std::erase_if(ties_, [](const auto& tie) { return tie.second.own.empty(); });
    chunk_ = std::min(round_up(largest, granule), most_at_once);
    terms_ = space().allocate(data_type_of<double>().size_of(chunk_));
    sums_ = space().allocate(data_type_of<double>().size_of(chunk_));
  }

  /// Collective over the pipeline. Gives each copy the values of its original.
  void broadcast_values() const {
    const std::vector<std::span<std::byte>> values = own_values();
    for (const auto& [original, tie] : ties_) {
      if (tie.own.front() == original) send_to_others(tie, original, values[original]);
      const Mailbox::Message message = take_unless_held(original);
      const std::span<const std::byte> from =
          tensors()[original].is_held ? values[original]
                                      : std::span{message.data.get(), message.envelope.bytes()};
      for (const std::size_t copy : tie.own) {
        if (copy != original) context_.backend->copy_now(from, values[copy].data());
      }
    }
    // A rank must not go on and end while its messages are unread.
    if (context_.pipeline_group != nullptr) context_.pipeline_group->barrier();
    store_->sync_values();
  }

  /// Collective over the pipeline, once the gradients are reduced. Gives each copy the sum of all
  /// copies' gradients, added in their order.
  void sum_gradients() const {
    for (const auto& [original, tie] : ties_) {
      if (!is_trained(original) || tie.copies.size() == 1) continue;
      std::vector<Array> own;
      for (const std::size_t copy : tie.own) {
        own.push_back(store_->gradients().reduced(context_.layout->slot_of(copy)));
        send_to_others(tie, copy, own.back().bytes());
      }
      std::vector<Mailbox::Message> messages;
      std::vector<Term> terms;
      for (auto next = own.begin(); const std::size_t copy : tie.copies) {
        const bool is_held = tensors()[copy].is_held;
        std::byte* sent = messages.emplace_back(take_unless_held(copy)).data.get();
        terms.push_back({is_held ? (next++)->data : sent, /*is_message=*/!is_held});
      }
      add_up(terms, own);
    }
  }

  // Under `Reproducible`, a micro-batch's gradient is rounded to integers once, and so must be
  // added up before that as it would be on one stage. The next two functions carry the sum so far
  // from each backward pass to the next that can add to it.

  /// Call it before the backward function.
  void take_over(const StagePort::Position& pass) const {
    for (const auto& [original, tie] : ties_) {
      const std::optional<int> from = next_stage(tie, pass, 1);
      if (!from || !is_trained(original)) continue;
      const Mailbox::Message message = context_.mailbox->take(
          *from % ranks(), tag_of(Traffic::tied_terms, pass.stage, pass.micro_batch,
                                  static_cast<std::int64_t>(original)));
      const Array sum = gradient_of(tie.own.front());
      ParameterMemory* memory = tensors()[tie.own.front()].memory;
      const bool is_stale = memory != nullptr && std::exchange(memory->is_grad_stale, false);
      const std::array terms{Term{message.data.get(), /*is_message=*/true}, Term{sum.data}};
      add_up(std::span{terms}.first(is_stale ? 1 : 2), {&sum, 1});
    }
  }

  /// Call it once the pass has written its gradients.
  void pass_on(const StagePort::Position& pass) const {
    for (const auto& [original, tie] : ties_) {
      if (!is_trained(original) || (tie.own.size() == 1 && pass.stages == 1)) continue;
      const Array sum = gradient_of(tie.own.front());
      for (const std::size_t copy : std::span{tie.own}.subspan(1)) {
        add_up(std::array{Term{sum.data}, Term{gradient_of(copy).data}}, {&sum, 1});
        clear(*context_.backend, gradient_of(copy));
      }
      const std::optional<int> to = next_stage(tie, pass, -1);
      if (!to) continue;
      send(*to % ranks(),
           tag_of(Traffic::tied_terms, *to, pass.micro_batch, static_cast<std::int64_t>(original)),
           sum.bytes());
      clear(*context_.backend, sum);
    }
  }

  /// Collective over the mesh. Throws on every rank, naming the tensor, unless its copies are
  /// equal.
  void require_equal() const {
    const std::vector<std::span<std::byte>> values = own_values();
    std::vector<std::int64_t> checksums(values.size());
    for (const auto& tie : ties_) {
      for (const std::size_t copy : tie.second.own)
        checksums[copy] = checksum_of(values[copy], space());
    }
    if (context_.pipeline_group != nullptr) checksums = context_.pipeline_group->sum(checksums);
    std::string error;
    for (std::size_t index = 0; index < checksums.size() && error.empty(); ++index) {
      if (checksums[index] == checksums[tensors()[index].original]) continue;
      error = concat("the stages' copies of the tied tensor ", Quoted{tensors()[index].name},
                     " differ; write the same values on each stage that has one");
    }
    agree_on_error(*context_.all_ranks, context_.call("step"), error);
  }

  void add_to(MemoryReport& report) const {
    report.in_flight += std::ssize(terms_.as<std::byte>()) + std::ssize(sums_.as<std::byte>());
  }

 private:
  static constexpr std::int64_t most_at_once = std::int64_t{1} << 18U;

  /// The tensors that have one original, which comes first.
  struct Tie {
    std::vector<std::size_t> copies;
    std::vector<std::size_t> own;
    std::set<int> holders;
  };

  struct Term {
    std::byte* data = nullptr;
    bool is_message = false;
  };

  [[nodiscard]] std::span<const TensorInfo> tensors() const { return context_.table->tensors(); }
  [[nodiscard]] MemorySpace space() const { return context_.backend->space(); }
  [[nodiscard]] int ranks() const { return tensors().front().holder.ranks; }
  [[nodiscard]] bool is_trained(std::size_t tensor) const {
    return tensors()[tensor].is_trained && !frozen_->is_frozen(tensor);
  }

  /// Returns the elements of each tied tensor that this rank looks after, by tensor.
  [[nodiscard]] std::vector<std::span<std::byte>> own_values() const {
    std::vector<std::span<std::byte>> values(tensors().size());
    context_.table->for_each_buffer([&](const TensorInfo& known, const Tensor& now) {
      values[static_cast<std::size_t>(&known - tensors().data())] = now.value;
    });
    for (const auto& tie : ties_) {
      for (const std::size_t copy : tie.second.own) {
        if (!tensors()[copy].is_trained) continue;
        const Slot& slot = context_.layout->slot_of(copy);
        const auto [start, size] = context_.layout->owned_of(slot);
        if (size > 0)
          values[copy] = {static_cast<std::byte*>(store_->value_at(slot, start)),
                          tensors()[copy].type.size_of(size)};
      }
    }
    return values;
  }

  /// Returns a gradient where the running closure writes it.
  [[nodiscard]] Array gradient_of(std::size_t index) const {
    const TensorInfo& tensor = tensors()[index];
    return {(tensor.shard != nullptr ? tensor.memory->open_grad() : tensor.grad).data(),
            tensor.shape.size(), tensor.type};
  }

  /// Returns the nearest stage in a direction whose rank has a copy.
  [[nodiscard]] std::optional<int> next_stage(const Tie& tie, const StagePort::Position& pass,
                                              int direction) const {
    for (int stage = pass.stage + direction; stage >= 0 && stage < pass.stages;
         stage += direction) {
      if (tie.holders.contains(stage % ranks())) return stage;
    }
    return std::nullopt;
  }

  void send(int to, const Envelope::Tag& tag, std::span<const std::byte> bytes) const {
    context_.mailbox->send(to, {.tag = tag, .shape = {bytes.size()}},
                           [&](std::byte* room) { context_.backend->copy_now(bytes, room); });
  }

  void send_to_others(const Tie& tie, std::size_t copy, std::span<const std::byte> bytes) const {
    for (const int holder : tie.holders) {
      if (holder != tensors()[copy].holder.rank)
        send(holder, tag_of(Traffic::tied_tensors, static_cast<std::int64_t>(copy)), bytes);
    }
  }

  [[nodiscard]] Mailbox::Message take_unless_held(std::size_t copy) const {
    if (tensors()[copy].is_held) return {};
    return context_.mailbox->take(tensors()[copy].holder.rank,
                                  tag_of(Traffic::tied_tensors, static_cast<std::int64_t>(copy)));
  }

  /// Writes the sum of the terms to each of the results, whose size and type they have.
  void add_up(std::span<const Term> terms, std::span<const Array> results) const {
    Backend& backend = *context_.backend;
    const DataType type = results.front().type;
    const DataType wide = context_.layout->formats().front().wide;
    for (std::int64_t done = 0; done < results.front().size; done += chunk_) {
      const std::int64_t size = std::min(chunk_, results.front().size - done);
      const Array sums{sums_.as<std::byte>().data(), size, type.bytes < wide.bytes ? wide : type};
      for (const Term& term : terms) {
        Array part{term.data + type.size_of(done), size, type};
        if (term.is_message && space().gpu() != MemorySpace::host) {
          backend.copy_now(part.bytes(), terms_.as<std::byte>().data());
          part.data = terms_.as<std::byte>().data();
        }
        transfer(backend, part, sums, &term == terms.data() ? Store::assign : Store::add);
      }
      for (const Array& result : results) transfer(backend, sums, result.part(done, size));
    }
  }

  StepContext context_;
  ParameterStore* store_;
  const FrozenTensors* frozen_;
  std::map<std::size_t, Tie> ties_;  // By original. It has those of which this rank has a copy.
  std::int64_t chunk_ = 0;
  Memory terms_;
  Memory sums_;
};

}  // namespace ddp::detail
