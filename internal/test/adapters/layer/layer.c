// The entry points, the list of rules, and what tests control them with.
#include "layer.h"

#include <stdio.h>
#include <unistd.h>

const struct profile *profile;

// first stands before all rules, and has no hooks.
static struct rule first;

void add_rule(struct rule *rule)
{
	struct rule *before = &first;
	while (before->next && before->next->level <= rule->level)
		before = before->next;
	rule->next = before->next;
	before->next = rule;
}

void broken(struct rule *rule) { rule->times_broken++; }

void *refuse(int error)
{
	errno = error;
	return NULL;
}

// A call holds the counts of one function, and what a test has asked of it.
struct call {
	const char *name;
	_Atomic int made, waiting;
	_Atomic int delay_ms;
	_Atomic bool blocked;
	_Atomic int failures_left, error;
};

#define INDEX(type, failure, name, params, args) index_##name,
enum { CALLS(INDEX) };

#define CALL(type, failure, function, params, args) {.name = #function},
static struct call calls[] = {CALLS(CALL)};

// A blocked call goes on after this long. If it has bypassed Go's scheduler, the
// test may have no processor left to release it with.
#define MAX_BLOCK_MS 20000

// begin counts a call, makes it wait as the test has asked, and reports whether it
// should fail.
static bool begin(struct call *call)
{
	call->made++;
	if (call->delay_ms > 0 || call->blocked) {
		int saved = errno;
		call->waiting++;
		for (int ms = 0; ms < call->delay_ms || (call->blocked && ms < MAX_BLOCK_MS); ms += 5) {
			struct timespec left = {.tv_nsec = 5000000};
			while (nanosleep(&left, &left) != 0) {
			}
		}
		call->waiting--;
		errno = saved;
	}
	return call->failures_left > 0 && call->failures_left-- > 0;
}

#define DEFINE(type, failure, name, params, args)             \
	type after_##name(struct rule *rule, UNWRAP params)       \
	{                                                         \
		for (rule = rule->next; rule; rule = rule->next)      \
			if (rule->name && rule->on)                       \
				return rule->name(rule, UNWRAP args);         \
		return name args;                                     \
	}                                                         \
	EXPORT type strict_##name params                          \
	{                                                         \
		if (begin(&calls[index_##name])) {                    \
			int error = calls[index_##name].error;            \
			return failure;                                   \
		}                                                     \
		return after_##name(&first, UNWRAP args);             \
	}
CALLS(DEFINE)

// The rest of this file is for package adapters. A result of -1 means an unknown name.

EXPORT int control_use(const char *name)
{
	const struct profile *found = find_profile(name);
	if (!found)
		return -1;
	profile = found;
	for (struct rule *rule = first.next; rule; rule = rule->next) {
		rule->on = rule->adapters & profile->adapter;
		rule->times_broken = 0;
		if (rule->reset)
			rule->reset();
	}
	for (struct call *call = calls; call < calls + LENGTH(calls); call++)
		call->made = 0;
	return 0;
}

// control_switch turns a rule on or off, and returns whether it was on.
EXPORT int control_switch(const char *name, bool on)
{
	for (struct rule *rule = first.next; rule; rule = rule->next) {
		if (strcmp(rule->name, name) == 0) {
			bool was = rule->on;
			rule->on = on;
			return was;
		}
	}
	return -1;
}

// control_take_broken returns the name of a rule that has been broken, or "", and
// forgets that it was.
EXPORT const char *control_take_broken(void)
{
	for (struct rule *rule = first.next; rule; rule = rule->next) {
		if (rule->times_broken > 0) {
			rule->times_broken = 0;
			return rule->name;
		}
	}
	return "";
}

EXPORT const char *control_source(const char *name)
{
	for (struct rule *rule = first.next; rule; rule = rule->next)
		if (strcmp(rule->name, name) == 0 && rule->source)
			return rule->source;
	return "";
}

// control_find_call returns the index that the functions below take.
EXPORT int control_find_call(const char *name)
{
	for (size_t i = 0; i < LENGTH(calls); i++)
		if (strcmp(calls[i].name, name) == 0)
			return i;
	return -1;
}

EXPORT int control_made(int call) { return calls[call].made; }
EXPORT int control_waiting(int call) { return calls[call].waiting; }
EXPORT void control_delay(int call, int ms) { calls[call].delay_ms = ms; }
EXPORT void control_block(int call, bool blocked) { calls[call].blocked = blocked; }

EXPORT void control_fail(int call, int error, int times)
{
	calls[call].error = error;
	calls[call].failures_left = times;
}

// start runs after every rule has been added. The variables are for programs that
// a test starts, which cannot call the functions above.
__attribute__((constructor(300))) static void start(void)
{
	const char *name = getenv("LAB_ADAPTER"), *rules = getenv("LAB_ADAPTER_RULES");
	if (control_use(name ? name : "plain") < 0) {
		fprintf(stderr, "strict layer: no profile is named %s\n", name);
		abort();
	}
	char *list = strdup(rules ? rules : ""), *rest = list;
	while ((name = strsep(&rest, " ")) && *name) {
		if (control_switch(name, true) < 0) {
			fprintf(stderr, "strict layer: no rule is named %s\n", name);
			abort();
		}
	}
	free(list);
}
