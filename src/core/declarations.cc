#include "core/declarations.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <tuple>

#include "core/arguments.h"
#include "core/pattern.h"
#include "latentops/check.h"

namespace latentops {
namespace {

constexpr size_t kLongestName = 64;

// Python's keywords, and the words that torch's schemas and namespaces take for themselves.
constexpr std::string_view kReserved =
    " False None True and as assert async await break class continue def del elif else except"
    " finally for from global if import in is lambda nonlocal not or pass raise return try while"
    " with yield name self ";

bool is_word(std::string_view name) {
  return !name.empty() && name.size() <= kLongestName && std::ranges::all_of(name, [](char c) {
    return c == '_' || (c >= '0' && c <= '9') || (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z');
  });
}

void check_name(std::string_view what, std::string_view name) {
  const bool is_fit = is_word(name) && name[0] >= 'A' && name[0] != '_' &&
                      kReserved.find(text(" ", name, " ")) == std::string_view::npos;
  if (!is_fit)
    refuse(ErrorKind::value, what,
           "a letter and up to 63 letters, digits or underscores, but no keyword", in_quotes(name));
}

bool is_known(DType type) { return type > DType::none && type <= DType::fp64; }

size_t field_size(const Argument& argument) {
  return argument.is_tensor()            ? sizeof(Tensor)
         : argument.role == Role::flag   ? sizeof(bool)
         : argument.role == Role::choice ? sizeof(int32_t)
                                         : sizeof(int64_t);
}

class Validation {
 public:
  explicit Validation(Declaration& op) : op_(op), all_(op.arguments) {}

  void run() {
    expect(
        !all_.empty() && all_[0].is_tensor() && all_[0].role != Role::output && !all_[0].optional,
        "a first argument that is a tensor, and always given");
    expect(all_.size() <= kMaxArguments, text("at most ", kMaxArguments, " arguments"));
    expect(std::ranges::count(all_, Role::output, &Argument::role) <= kMaxOutputs,
           "at most 4 outputs");
    expect(std::ranges::any_of(all_, &Argument::is_written), "an output or an updated tensor");
    expect(std::ranges::is_partitioned(
               all_, [](const Argument& each) { return each.role != Role::output; }),
           "the outputs last");
    for (Argument& argument : all_) check_argument(argument);
    subject_ = op_.name;
    check_passes();
    expect(op_.tiles.size() <= kMaxTiles, "at most 4 tiles");
    for (const Tile& tile : op_.tiles) check_tile(tile);
    for (const std::string& pattern : op_.patterns) parse_pattern(op_, pattern);
  }

 private:
  void expect(bool holds, std::string_view rule) const {
    require(holds, subject_, text("a declaration with ", rule), "another");
  }

  const Argument* given_at(int position) const {
    const bool is_given =
        position >= 0 && position < std::ssize(all_) && all_[position].role != Role::output;
    return is_given ? &all_[position] : nullptr;
  }

  void check_argument(Argument& argument) {
    check_name(op_.name + ": an argument's name", argument.name);
    subject_ = op_.name + "." + argument.name;
    expect(argument.role >= Role::input && argument.role <= Role::choice, "a known role");
    expect(argument.name != "out" || argument.role == Role::output, "only an output named out");
    const size_t size = field_size(argument);
    expect(argument.offset <= op_.defaults.size() &&
               size <= op_.defaults.size() - argument.offset &&
               argument.offset % std::min(size, alignof(Tensor)) == 0,
           "an aligned field of the schema's own struct");
    for (const Argument& other : std::span(all_.data(), &argument)) {
      expect(other.name != argument.name, "a name of its own");
      expect(other.offset + field_size(other) <= argument.offset ||
                 argument.offset + size <= other.offset,
             "a field of its own");
    }
    if (argument.role == Role::output) complete_output(argument);
    if (argument.is_tensor()) check_tensor(argument);
    if (argument.role == Role::choice) check_choices(argument);
    expect(argument.autocast == Autocast::keep ||
               (argument.autocast == Autocast::cache && argument.is_tensor()) ||
               (argument.autocast > Autocast::cache && argument.autocast <= Autocast::fp32 &&
                argument.role == Role::input),
           "only inputs cast");
    expect(!argument.is_differentiated ||
               (argument.role == Role::input && std::ranges::any_of(argument.types, is_floating)),
           "only floating-point inputs differentiated");
  }

  void check_tensor(const Argument& argument) const {
    expect(!argument.types.empty() && std::ranges::all_of(argument.types, is_known),
           "one or more known types");
    expect(!field_of<Tensor>(op_.defaults.data(), argument), "no default for a tensor");
  }

  void check_choices(const Argument& argument) const {
    int32_t standard = 0;
    std::memcpy(&standard, &op_.defaults[argument.offset], sizeof standard);
    expect(std::ranges::count(argument.choices, standard, &Choice::value) > 0,
           "a default among the choices");
    expect(std::ranges::all_of(argument.choices, is_word, &Choice::name),
           "choices of letters, digits and underscores");
  }

  void complete_output(Argument& output) const {
    const OutputRule& rule = output.rule;
    const Argument* const like = given_at(rule.like);
    expect(like != nullptr && (like->is_tensor() || like->role == Role::choice) &&
               (!like->optional || output.is_gradient) && !output.optional,
           "the type of a tensor that is always given, or of a choice");
    output.types = like->types;
    for (const Choice& choice : like->choices) output.types.push_back(DType{choice.value});
    if (rule.dtype != DType::none) output.types = {rule.dtype};
    const Argument* const flag = given_at(rule.only_if);
    expect(rule.only_if < 0 || (flag != nullptr && flag->role == Role::flag),
           "a flag to ask for it");
    for (const OutputRule::Axis& axis : rule.axes) {
      const Argument* const source = given_at(axis.argument);
      const bool is_range = !axis.adds && (axis.axis == OutputRule::Axis::kAll ||
                                           axis.axis == OutputRule::Axis::kAllButLast);
      expect((axis.compute && !axis.adds) ||
                 (source != nullptr && source->is_tensor() &&
                  (is_range || (axis.axis >= -kMaxRank && axis.axis < kMaxRank))),
             "sizes from the inputs' axes");
    }
  }

  void check_passes() const {
    expect(!op_.forward.backends.empty(), "a kernel that this build can run");
    for (const Pass* pass : {&op_.forward, &op_.backward}) {
      for (const auto& [device, kernel] : pass->backends)
        expect(
            kernel.run && std::ranges::count(pass->backends, device, &Pass::Backend::device) == 1,
            "one kernel for a device");
      expect(!op_.fp64_by_reference || pass->backends.empty() || pass->reference.run,
             "a reference, for fp64");
    }
    const bool has_backward = !op_.backward.backends.empty();
    expect(has_backward == std::ranges::any_of(all_, &Argument::is_differentiated),
           "both a backward kernel and inputs that it differentiates, or neither");
    expect(!has_backward || std::ranges::count(all_, Role::updated, &Argument::role) == 0,
           "no updated tensor, as it has a backward pass");
  }

  void check_tile(const Tile& tile) const {
    check_name(op_.name + ": a tile's name", tile.name);
    expect(std::ranges::count(op_.tiles, tile.name, &Tile::name) == 1, "one tile of a name");
    expect(std::ranges::count(tile.candidates, tile.standard) > 0 &&
               std::ranges::min(tile.candidates) > 0,
           "positive candidates for a tile, its standard among them");
  }

  Declaration& op_;
  std::vector<Argument>& all_;
  std::string subject_ = op_.name;
};

bool is_same(const OutputRule::Axis& a, const OutputRule::Axis& b) {
  const auto fields = [](const OutputRule::Axis& each) {
    return std::tuple(each.argument, each.axis, each.compute != nullptr, each.reads_only_widths,
                      each.adds);
  };
  return fields(a) == fields(b);
}

bool is_same(const Argument& a, const Argument& b) {
  const auto fields = [](const Argument& each) {
    return std::tie(each.name, each.role, each.offset, each.types, each.optional, each.choices,
                    each.numbered, each.rule.like, each.rule.dtype, each.rule.only_if,
                    each.autocast, each.is_differentiated, each.is_saved);
  };
  return fields(a) == fields(b) &&
         std::ranges::equal(a.rule.axes, b.rule.axes,
                            [](const auto& x, const auto& y) { return is_same(x, y); });
}

}  // namespace

Declaration validated(Declaration op) {
  check_name("an operator's name", op.name);
  Validation(op).run();
  return op;
}

std::string difference(const Declaration& old, const Declaration& op) {
  if (old.arguments.size() != op.arguments.size())
    return text(op.arguments.size(), " arguments in place of ", old.arguments.size());
  for (size_t i = 0; i < op.arguments.size(); ++i) {
    const Argument& argument = op.arguments[i];
    if (!is_same(old.arguments[i], argument)) return "a change to " + argument.name;
    const size_t at = argument.offset;
    if (!argument.is_tensor() &&
        std::memcmp(&old.defaults[at], &op.defaults[at], field_size(argument)) != 0)
      return "another default for " + argument.name;
  }
  return old.defaults.size() == op.defaults.size() ? "" : "an argument struct of another size";
}

}  // namespace latentops
