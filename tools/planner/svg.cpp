#include <cmath>
#include <cstdint>
#include <string>
#include <string_view>

#include <ddp/detail/text.hpp>

#include "tools/planner/numbers.hpp"
#include "tools/planner/plan.hpp"

namespace planner {
namespace {

using ddp::detail::concat;
using ddp::detail::Decimals;

constexpr double left = 70;
constexpr double right = 690;
constexpr double top = 70;
constexpr double bottom = 330;
constexpr std::string_view ink = "#1f77b4";

Decimals pixels(double place) { return {place, 1}; }

/// `words` come from this program, and hold no markup.
std::string text(double x, double y, std::string_view words, std::string_view style = "") {
  return concat(R"(<text x=")", pixels(x), R"(" y=")", pixels(y), "\" ", style, ">", words,
                "</text>\n");
}

std::string line(double x1, double y1, double x2, double y2, std::string_view color) {
  return concat(R"(<path d="M)", pixels(x1), " ", pixels(y1), "L", pixels(x2), " ", pixels(y2),
                R"(" stroke=")", color, "\"/>\n");
}

/// Efficiency over the logarithm of the ranks.
class Chart {
 public:
  explicit Chart(const Plan& plan) : plan_{&plan} {}

  [[nodiscard]] std::string grid() const {
    std::string svg;
    for (int percent = 0; percent <= 100; percent += 20) {
      const double y = y_of(percent / 100.0);
      svg += line(left, y, right, y, "#ddd");
      svg += text(left - 12, y + 4, concat(percent, "%"), R"(text-anchor="end")");
    }
    const std::int64_t most = plan_->curve.back().ranks;
    for (std::int64_t ranks = 1; ranks <= most; ranks *= most > 8192 ? 4 : 2)
      svg += text(x_of(ranks), bottom + 20, concat(ranks), R"(text-anchor="middle")");
    return svg + text((left + right) / 2, bottom + 42, "ranks", R"(text-anchor="middle")");
  }

  [[nodiscard]] std::string curve() const {
    std::string corners;
    std::string marks;
    for (const Point& point : plan_->curve) {
      const Decimals x = pixels(x_of(point.ranks));
      const Decimals y = pixels(y_of(point.prediction.efficiency()));
      corners += concat(x, ",", y, " ");
      marks += concat(R"(<circle cx=")", x, R"(" cy=")", y, R"(" r=")",
                      point.ranks == plan_->request.ranks ? 7 : 4, R"(" stroke=")", ink,
                      R"(" fill=")", point.fits ? ink : "white", R"("><title>)", point.ranks,
                      " ranks, ", name_of(point.stage), ": ",
                      rounded(point.prediction.step().count() * 1e3), " ms</title></circle>\n");
    }
    return concat(R"(<polyline fill="none" stroke-width="2" stroke=")", ink, R"(" points=")",
                  corners, "\"/>\n", marks);
  }

  /// Each stage gets a vertical label where it begins, so that neighbouring labels have room.
  [[nodiscard]] std::string stages() const {
    std::string svg;
    const Point* before = nullptr;
    for (const Point& point : plan_->curve) {
      if (!point.fits || (before != nullptr && before->stage == point.stage)) continue;
      const double x = x_of(point.ranks);
      svg += line(x, top, x, bottom, "#bbb");
      svg += text(x + 14, bottom - 6, name_of(point.stage),
                  concat(R"*(fill="#555" transform="rotate(-90 )*", pixels(x + 14), " ", bottom - 6,
                         ")\""));
      before = &point;
    }
    return svg;
  }

 private:
  [[nodiscard]] double x_of(std::int64_t ranks) const {
    return left + (right - left) * std::log2(ranks) / std::log2(plan_->curve.back().ranks);
  }
  static double y_of(double efficiency) { return bottom - (bottom - top) * efficiency; }

  const Plan* plan_;
};

}  // namespace

std::string as_svg(const Plan& plan) {
  const Chart chart{plan};
  const auto& [gpu, network] = plan.request.cluster;
  const std::string title =
      "Predicted efficiency for " + abbreviated(plan.request.job.parameters) + " parameters";
  const std::string figures = concat(
      rounded(network.within.bandwidth / 1e9), " GB/s within a node of ", network.ranks_per_node,
      " and ", rounded(network.between.bandwidth / 1e9),
      " GB/s between nodes. A hollow point does not fit in ", rounded(gpu.memory / 1e9), " GB.");
  return concat(
      R"(<svg xmlns="http://www.w3.org/2000/svg" width="720" height="385" viewBox="0 0 720 385" )",
      R"(font-family="sans-serif" font-size="12">)", "\n",
      R"(<rect width="720" height="385" fill="white"/>)", "\n",
      text(left, 26, title, R"(font-size="16")"), text(left, 46, figures, R"(fill="#555")"),
      chart.grid(), chart.stages(), chart.curve(), "</svg>\n");
}

}  // namespace planner
