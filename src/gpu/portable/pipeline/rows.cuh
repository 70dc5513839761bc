// A block's work items, and how their resident and streamed rows reach it.
#pragma once

#include "gpu/common/queue.cuh"
#include "gpu/portable/pipeline/gather.cuh"

namespace foveal::gpu::portable {

/// The block's current item stays in shared memory, where it costs no registers.
FOVEAL_DEVICE Work& current_work() {
  static_assert(sizeof(Work) <= Layout::kWorkBytes);
  return *shared_at<Work>(kLayout.work);
}

FOVEAL_DEVICE bool leaves_sm(const Params& params) {
  return sm_index() >= params.first_reserved_sm &&
         atomicAdd(&params.work.queue->left, 1U) < static_cast<u32>(params.most_leaving);
}

/// Calls act(work) for each item that the block draws.
template <class Action>
FOVEAL_DEVICE void each_item(const Params& params, Action act) {
  wait_for_earlier_kernels();
  const auto draw = [&] {
    return find_item(params.work, atomicAdd(&params.work.queue->drawn, 1U));
  };
  const auto tiles_of = [&](Drawn drawn) -> u32 {
    if constexpr (!kListsTiles) return drawn.item->tiles;
    const int head = static_cast<int>(drawn.heads) * params.heads_per_item;
    return list_of(params.work, params.shape, *drawn.item, head)[TileLists::kTiles];
  };
  Work& work = current_work();
  while (true) {
    Drawn drawn{};
    if (threadIdx.x == 0 && !leaves_sm(params)) {
      do {
        drawn = draw();
      } while (drawn.item != nullptr && tiles_of(drawn) == 0);
    }
    __syncthreads();  // All shared memory is free after this.
    if (threadIdx.x == 0) {
      work.tiles = 0;
      if (drawn.item != nullptr) static_cast<Item&>(work) = *drawn.item;
      work.assign_heads(params, drawn);
      if (kListsTiles && drawn.item != nullptr) work.assign_list(params);
      if (kGathers && drawn.item != nullptr) assign_gather(params, work);
    }
    __syncthreads();
    if (work.tiles == 0) return;
    if constexpr (kGathers && !kByQueries) {
      each_set_of_keys(params, work, [&] { act(work); });
    } else {
      act(work);
    }
  }
}

/// One of the block's resident rows. Queries have the heads of a fold as consecutive rows.
struct Place {
  u32 batch;
  u32 row;  ///< Past the end of the item, its last row.
  u32 head;
  bool real;

  FOVEAL_DEVICE Place(const Params& params, const Work& work, int index) : batch(work.batch) {
    const int token = kByQueries ? index >> params.fold_log2 : index;
    row = work.row + lesser(token, work.rows - 1);
    head = kByQueries ? work.head + index - (token << params.fold_log2) : work.kv_head;
    real = token < work.rows;
    if constexpr (kGathers && kByQueries) {  // A fold may have fewer heads than rows.
      const u32 last = work.head + params.heads_per_item - 1;
      real = real && head <= last;
      head = lesser(head, last);
    } else if constexpr (kGathers) {
      real = resident_keys()[index] != kNoRow;
      row = real ? resident_keys()[index] : 0;
    }
  }

  [[nodiscard]] FOVEAL_DEVICE u32 flat_row(const Params& params) const {
    return batch * (kByQueries ? params.shape.q_rows : params.shape.k_rows) + row;
  }

  template <class T>
  [[nodiscard]] FOVEAL_DEVICE T* in(const View& view) const {
    return view.at<T>(batch, row, head);
  }
};

/// Outside ring attention, one call finishes every real query.
FOVEAL_DEVICE RowCarry carry_of(const Params& params, const Place& query) {
  if (!params.ring_step.given() || !query.real) return {false, false, query.real};
  return params.ring_step.carries[query.flat_row(params)];
}

/// Writes a query's row of out or dq: `factor` times this call's accumulator, plus `earlier` times
/// the one carried from earlier ring steps. The whole wave calls this.
template <int kColumns>
FOVEAL_DEVICE void store_result(const Params& params, const Place& query,
                                Accumulator<kWaveRows, kColumns>& acc, int r, float factor,
                                float earlier, const View& result, int columns) {
  const RowCarry carry = carry_of(params, query);
  if (carry.loads || carry.stores) {
    float* carried = query.in<float>(params.ring_step.accumulator) + lane_column();
    each_pair_of(acc, r, columns, [&](float& first, float& second, int column) {
      float2& pair = *reinterpret_cast<float2*>(carried + column);
      const float2 old = carry.loads ? pair : float2{0, 0};
      first = fmaf(old.x, earlier, first * factor);
      second = fmaf(old.y, earlier, second * factor);
      if (carry.stores) pair = {first, second};
    });
    factor = 1;
  }
  store_row(acc, r, factor, query.in<Element>(result), carry.finishes ? columns : 0);
}

/// Stores or adds an accumulator of dk or dv from block row `origin` on. The whole wave calls this.
template <int kRows, int kColumns>
FOVEAL_DEVICE void store_key_gradient(const Params& params, const Work& work,
                                      Accumulator<kRows, kColumns>& acc, float factor,
                                      const View& view, int columns, int origin,
                                      int first_column = 0) {
  FOVEAL_UNROLL
  for (int r = 0; r < acc.kRowCount; ++r) {
    Place key(params, work, origin + lane_row() + row_step(r));
    const int own_columns = key.real ? columns - first_column : 0;
    if (params.add_key_gradients) {
      key.head = work.key_accumulator;
      float* row = key.in<float>(view) + first_column + lane_column();
      each_pair_of(acc, r, own_columns, [&](float first, float second, int column) {
        add_pair(row + column, first * factor, second * factor);
      });
    } else {
      store_row(acc, r, factor, key.in<Element>(view) + first_column, own_columns);
    }
  }
}

/// The block's rows of one tensor, as the left operand of a wave's GEMMs.
template <int kColumns, bool kInRegisters, int kOffset>
class Resident {
 public:
  FOVEAL_DEVICE Resident(const Params& params, const Work& work, const View& view, int columns) {
    if constexpr (!kInRegisters) {
      Tile<kColumns>{kOffset}.template start_filling<kBlockRows>(columns, [&](int index) {
        const Place place(params, work, index);
        return RowSource{place.in<Element>(view), place.real};
      });
    } else {
      registers_.each_pair([&](u32& pair, int r, int i) {
        const Place place(params, work, block_row(r));
        const int step = head_column(column_step(i));
        const Element* source = place.in<Element>(view) + lane_column() + step;
        const bool real = place.real && step < columns - lane_column();
        pair = real ? __ldg(reinterpret_cast<const u32*>(source)) : 0;
      });
    }
  }

  [[nodiscard]] FOVEAL_DEVICE Fragment left(int row, int column) const {
    if constexpr (kInRegisters) return registers_.left(row, column);
    return Tile<kColumns>{kOffset}.from(wave_origin()).left(row, column);
  }

 private:
  Rounded<kColumns / kSlices> registers_;
};

/// Q or K.
using ScoreResident = Resident<kDim, kTiling.score_operand_in_registers, kLayout.resident_scores>;
/// dO or V.
using ValueResident = Resident<kDimV, kTiling.value_operand_in_registers, kLayout.resident_values>;

/// A position in the loop over an item's streamed tiles.
struct Cursor {
  int tile;
  int head;  ///< The first query head, where keys are resident.
  u32 word;  ///< Of the tile list, if there is one. With `select`, the buffer of its Contents.

  /// What a row of the tile adds to `head`.
  [[nodiscard]] FOVEAL_DEVICE static int head_step(const Params& params, int row) {
    return row & (streamed_heads(params) - 1);
  }

  [[nodiscard]] FOVEAL_DEVICE Contents contents(const Params& params) const {
    return {params, tile, static_cast<int>(word)};
  }

  [[nodiscard]] FOVEAL_DEVICE ListedTile listed(const Work& work) const {
    if constexpr (!kListsTiles) return ListedTile::with_edges(work.band_begin);
    return TileList{nullptr, work.granule_log2}.at(tile, kTileRows, word);
  }

  /// The tile's first streamed row.
  [[nodiscard]] FOVEAL_DEVICE int first(const Work& work) const {
    return kListsTiles ? listed(work).row() : work.tile_begin(tile, kTileRows);
  }
};

/// A tile's buffers, from one of its rows on.
struct Streamed {
  int stage_offset;
  int row = 0;
  bool values_in_keys = false;

  FOVEAL_DEVICE static Streamed stage(const Params& params, int offset) {
    return {offset, 0, kReadsValuesInKeys && params.values_in_keys};
  }

  [[nodiscard]] FOVEAL_DEVICE Streamed from(int first) const {
    return {stage_offset, first, values_in_keys};
  }

  /// K or Q.
  [[nodiscard]] FOVEAL_DEVICE Tile<kDim> scores() const {
    return Tile<kDim>{kLayout.streamed_scores + stage_offset}.from(row);
  }
  /// V or dO.
  [[nodiscard]] FOVEAL_DEVICE Tile<kValueColumns> values() const {
    const int offset = values_in_keys ? kLayout.streamed_scores : kLayout.streamed_values;
    return Tile<kValueColumns>{offset + stage_offset}.from(row);
  }
  [[nodiscard]] FOVEAL_DEVICE RowTerms* terms() const {
    return shared_at<RowTerms>(kLayout.streamed_terms + stage_offset) + row;
  }
  /// The offsets of the two parts of the RowStatistics, each an array of its own.
  [[nodiscard]] FOVEAL_DEVICE int lse2() const {
    return kLayout.statistics + stage_offset + 4 * row;
  }
  [[nodiscard]] FOVEAL_DEVICE int delta() const { return lse2() + 4 * kTileRows; }
};

/// Streamed rows from here on are padding, or past the end. Tiles get zeros for them.
FOVEAL_DEVICE int stream_end(const Params& params, const Work& work) {
  return lesser(work.streamed_padding, kByQueries ? params.shape.k_rows : params.shape.q_rows);
}

/// The row that score options index. A row outside the ring step is masked, so any value will do.
FOVEAL_DEVICE int global_row(const int* listed_rows, int row) {
  if (listed_rows == nullptr) return row;
  const int global = __ldg(listed_rows + row);
  return global != kNoRow ? global : 0;
}

FOVEAL_DEVICE RowTerms query_terms(const Params& params, int batch, int head, int row,
                                   int diagonal) {
  const Dropout& dropout = params.dropout;
  const int global = global_row(params.ring_step.query_rows, row);
  RowTerms terms{params.bias.offset(batch, head, row, 0), global + diagonal, 0};
  if constexpr (kOptions.dropout) {
    terms.word = Dropout::word(dropout.query_stream(dropout.key_stream(), batch, head), global);
  }
  return terms;
}

FOVEAL_DEVICE RowTerms key_terms(const Params& params, int row) {
  const int global = global_row(params.ring_step.key_rows, row);
  return {global * params.bias.key_stride, global,
          kOptions.dropout ? Dropout::word(params.dropout.key_stream(), global) : 0};
}

/// Puts the resident rows' intervals and RowTerms into shared memory.
FOVEAL_DEVICE void describe_residents(const Params& params, const Work& work) {
  static_assert(kBlockRows <= kThreads);
  const int index = thread_index();
  if (index >= kBlockRows) return;
  const Place place(params, work, index);
  const u32 row = place.flat_row(params);
  const int target = kLayout.intervals + index * interval_bytes(kPass);
  if constexpr (kByQueries) {
    start_copy(target, params.visible_keys + row, place.real);
  } else {
    start_copy(target, params.visible_queries + row, place.real);
  }
  if constexpr (kOptions.select && !kGathers)
    find_named_keys(params, work, static_cast<int>(place.row));
  if constexpr (!kOptions.reads_rows()) return;
  const int own = static_cast<int>(place.row);
  RowTerms& terms = shared_at<RowTerms>(kLayout.resident_terms)[index];
  if constexpr (kByQueries) {
    // Only the tiles of dbias span several documents.
    const int diagonal =
        kPass == Pass::dbias && kOptions.alibi ? params.diagonals[row] : work.diagonal;
    terms = query_terms(params, work.batch, static_cast<int>(place.head), own, diagonal);
  } else {
    terms = key_terms(params, own);
  }
}

/// Starts copying a streamed tile. The whole block calls this.
FOVEAL_DEVICE void start_streaming(const Params& params, const Work& work, Cursor cursor,
                                   Streamed target) {
  const int first = kGathers ? 0 : cursor.first(work);
  const int real_rows = stream_end(params, work) - first;
  const u32 batch = work.batch;
  const u32 head = kByQueries ? work.kv_head : cursor.head;
  const auto rows_of = [&](const View& view) {
    return [&, corner = view.at<Element>(batch, static_cast<u32>(first), head)](int row) {
      const Element* start = corner + Cursor::head_step(params, row) * view.head_stride;
      if constexpr (kGathers) row = lesser(cursor.contents(params).row(row), real_rows);
      return RowSource{start + static_cast<u32>(row) * view.row_stride, row < real_rows};
    };
  };
  target.scores().start_filling<kTileRows>(params.shape.dim,
                                           rows_of(kByQueries ? params.k : params.q));
  if (!Streamed::stage(params, 0).values_in_keys) {
    target.values().start_filling<kTileRows>(params.shape.dim_v,
                                             rows_of(kByQueries ? params.v : params.dout));
  }

  static_assert(kTileRows <= kThreads);
  const int index = thread_index();
  if (index >= kTileRows) return;
  const int own = kGathers ? cursor.contents(params).row(index) : index;
  [[maybe_unused]] const int row = first + lesser(own, real_rows - 1);
  [[maybe_unused]] const int own_head = cursor.head + Cursor::head_step(params, index);
  if constexpr (!kByQueries) {
    const u32 place = params.statistics_rows.index(batch * params.shape.q_rows + row, own_head);
    start_copy(target.from(index).lse2(), &params.statistics[place].lse2, own < real_rows);
    start_copy(target.from(index).delta(), &params.statistics[place].delta, own < real_rows);
  }
  if constexpr (kOptions.reads_rows()) {
    target.terms()[index] = kByQueries
                                ? key_terms(params, row)
                                : query_terms(params, work.batch, own_head, row, work.diagonal);
  }
}

/// Calls act(cursor, streamed) for each of the item's tiles, behind a barrier at which all copies
/// that the block has started have landed. Resident keys walk their query heads one by one, and
/// downwards: under a causal mask a document's items then meet the same tiles in L2.
///
/// An action with a third parameter gets a function to call when the next tile's copies shall
/// start.
template <class Action>
FOVEAL_DEVICE void each_tile(const Params& params, const Work& work, Action act) {
  const int tiles = work.tiles;
  const auto at = [&](int tile, int head) {
    return Cursor{tile, head, kListsTiles ? work.tile_list(params).word(tile) : 0};
  };
  const auto after = [&](Cursor cursor) {
    Cursor next = kByQueries        ? at(cursor.tile + 1, cursor.head)
                  : cursor.tile > 0 ? at(cursor.tile - 1, cursor.head)
                                    : at(tiles - 1, cursor.head + streamed_heads(params));
    if constexpr (kGathers) next.word = cursor.word == 2 ? 0 : cursor.word + 1;
    return next;
  };
  Cursor cursor = at(kByQueries ? 0 : tiles - 1, work.head);
  int stage_offset = 0;
  describe_residents(params, work);
  if constexpr (kGathers) {
    cursor.contents(params).start_loading();
    after(cursor).contents(params).start_loading();
    finish_copies();
    __syncthreads();
  }
  start_streaming(params, work, cursor, {0});
#pragma unroll 1
  for (int left = tiles * (kByQueries ? 1 : params.heads_per_item / streamed_heads(params));
       left > 0; --left) {
    finish_copies();
    __syncthreads();
    if (kGathers && left > 2) after(after(cursor)).contents(params).start_loading();
    const int other_offset = kTiling.stages == 2 ? kLayout.stage_bytes - stage_offset : 0;
    const auto prefetch = [&] {
      if (kTiling.stages == 2 && left > 1)
        start_streaming(params, work, after(cursor), {other_offset});
    };
    if constexpr (requires { act(cursor, Streamed{}, prefetch); }) {
      act(cursor, Streamed{stage_offset}, prefetch);
    } else {
      prefetch();
      act(cursor, Streamed::stage(params, stage_offset));
    }
    cursor = after(cursor);
    stage_offset = other_offset;
    if (kTiling.stages == 1 && left > 1) {
      __syncthreads();
      start_streaming(params, work, cursor, {0});
    }
  }
}

}  // namespace foveal::gpu::portable
