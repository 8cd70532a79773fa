#include "core/pattern.h"

#include <algorithm>
#include <charconv>
#include <set>

#include "latentops/check.h"

namespace latentops {
namespace {

constexpr size_t kMostSteps = 16;

bool is_well_formed(const std::string& literal) {
  if (literal[0] == '\'') return literal.size() > 1 && literal.back() == '\'';
  double number = 0;
  const char* const end = literal.data() + literal.size();
  const auto [stop, error] = std::from_chars(literal.data(), end, number);
  return stop == end && error == std::errc{};
}

class Parser {
 public:
  Parser(const Declaration& op, const std::string& pattern) : op_(op), pattern_(pattern) {}

  std::vector<PatternStep> steps() {
    std::vector<PatternStep> all;
    do {
      PatternStep step{.results = words(), .name = {}, .arguments = {}};
      if (takes('=')) step.results.push_back(word());
      step.name = step.results.back();
      step.results.pop_back();
      expect(takes('('), "steps like y = name(x)");
      step.arguments = words();
      expect(takes(')'), "steps like y = name(x)");
      all.push_back(std::move(step));
    } while (takes(';'));
    expect(at_ == pattern_.size(), "a semicolon between steps");
    expect(all.size() <= kMostSteps, "at most 16 steps");
    check_names(all);
    return all;
  }

 private:
  void expect(bool holds, std::string_view rule) const {
    require(holds, op_.name, text("a pattern with ", rule), in_quotes(pattern_, 400));
  }

  void skip_spaces() { at_ = std::min(pattern_.find_first_not_of(" \n", at_), pattern_.size()); }

  bool takes(char mark) {
    skip_spaces();
    const bool is_there = at_ < pattern_.size() && pattern_[at_] == mark;
    at_ += is_there ? 1 : 0;
    return is_there;
  }

  std::string word() {
    skip_spaces();
    const size_t first = at_;
    at_ = std::min(pattern_.find_first_of(" \n,;=()", at_), pattern_.size());
    expect(at_ > first, "steps like y = name(x)");
    return pattern_.substr(first, at_ - first);
  }

  std::vector<std::string> words() {
    std::vector all{word()};
    while (takes(',')) all.push_back(word());
    return all;
  }

  void check_names(const std::vector<PatternStep>& steps) const {
    std::set<std::string> known;
    for (const Argument& each : op_.arguments) {
      if (each.role != Role::output) known.insert(each.name);
    }
    for (const PatternStep& step : steps) {
      for (const std::string& name : step.arguments)
        expect(is_literal(name) ? is_well_formed(name) : known.contains(name),
               text("an argument, an earlier result or a literal for ", in_quotes(name)));
      for (const std::string& name : step.results)
        expect(!is_literal(name) && known.insert(name).second,
               text("a new name for ", in_quotes(name)));
    }
    for (const Argument& each : op_.arguments)
      expect(known.contains(each.name) || each.rule.only_if >= 0, "a step that gives " + each.name);
  }

  const Declaration& op_;
  const std::string& pattern_;
  size_t at_ = 0;
};

}  // namespace

std::vector<PatternStep> parse_pattern(const Declaration& op, const std::string& pattern) {
  return Parser(op, pattern).steps();
}

}  // namespace latentops
