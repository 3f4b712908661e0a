#include "attention/row_sums.h"

#include "common/parallel.h"

namespace sf {

RowSums::RowSums(const sf_rows& target, const sf_lists& lists, Span Tile::*side, const std::vector<Tile>& tiles,
                 const Schedule& schedule)
    : target_(target),
      lists_(lists),
      schedule_(schedule),
      written_(static_cast<size_t>(schedule.head_parts * lists.num_rows)),
      aside_(static_cast<size_t>(schedule.workers())) {
  if (schedule.tile_parts.size() == 1) return;
  owner_.resize(static_cast<size_t>(lists.num_rows));
  for (auto part = static_cast<int32_t>(schedule.tile_parts.size()) - 1; part >= 0; --part) {
    for (int64_t t = schedule.tile_parts[part].begin; t < schedule.tile_parts[part].end; ++t) {
      const Span slots = tiles[t].*side;
      for (int64_t slot = slots.begin; slot < slots.end; ++slot) owner_[row_at(lists, slot)] = part;
    }
  }
}

void RowSums::add(int64_t worker, Planes& planes, Span slots, float scale) {
  uint8_t* written = written_.data() + schedule_.head_part(worker) * lists_.num_rows;
  const int64_t part = schedule_.tile_part(worker);
  for (int64_t i = 0; i < slots.size(); ++i) {
    const int64_t row = row_at(lists_, slots.begin + i);
    if (!owner_.empty() && owner_[row] != part) {
      add_aside(worker, planes, i, row, scale);
      continue;
    }
    const bool adding = written[row];
    written[row] = 1;
    planes.for_vecs(i, target_, row, [=](float* packed, float* sum, int64_t lanes, int64_t) {
      fma(Vec::load(packed), Vec::all(scale), adding ? Vec::load(sum, lanes) : Vec::all(0.0f)).store(sum, lanes);
    });
  }
}

void RowSums::add_aside(int64_t worker, Planes& planes, int64_t i, int64_t row, float scale) {
  Aside& aside = aside_[worker];
  const int64_t width = target_.width, row_size = schedule_.heads_per_part * width;
  const auto [entry, is_new] = aside.place_of_row.try_emplace(row, static_cast<int64_t>(aside.rows.size()));
  if (is_new) {
    aside.rows.push_back(row);
    aside.values.resize(aside.values.size() + static_cast<size_t>(row_size));
  }
  float* sum = aside.values.data() + entry->second * row_size;
  planes.for_vecs(i, target_, row, [&](float* packed, float*, int64_t lanes, int64_t) {
    fma(Vec::load(packed), Vec::all(scale), Vec::load(sum, lanes)).store(sum, lanes);
    sum += std::min<int64_t>(lanes, kLanes);
  });
}

void RowSums::finish() {
  if (target_.width == 0) return;
  const int64_t workers = std::min(schedule_.workers(), schedule_.threads), rows = lists_.num_rows;
  parallel_workers(workers, [&](int64_t w) { finish_rows({rows * w / workers, rows * (w + 1) / workers}); });
}

void RowSums::finish_rows(Span rows) {
  for (int64_t worker = 0; worker < schedule_.workers(); ++worker) {
    const Span heads = schedule_.heads_of(worker);
    if (schedule_.tile_part(worker) == 0) {
      const uint8_t* written = written_.data() + schedule_.head_part(worker) * lists_.num_rows;
      for (int64_t row = rows.begin; row < rows.end; ++row) {
        if (written[row]) continue;
        for (int64_t h = heads.begin; h < heads.end; ++h) std::fill_n(head_of(target_, row, h), target_.width, 0.0f);
      }
    }
    const Aside& aside = aside_[worker];
    for (size_t place = 0; place < aside.rows.size(); ++place) {
      const int64_t row = aside.rows[place];
      if (row < rows.begin || row >= rows.end) continue;
      const float* values = aside.values.data() + static_cast<int64_t>(place) * heads.size() * target_.width;
      for (int64_t h = heads.begin; h < heads.end; ++h) {
        float* sum = head_of(target_, row, h);
        for (int64_t c = 0; c < target_.width; ++c) sum[c] += *values++;
      }
    }
  }
}

}  // namespace sf
