package dial

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// This file words the error of a dial whose attempts all failed.

// An error's text has at most maxCauses causes, and maxNames attempts for each.
const (
	maxCauses = 3
	maxNames  = 4
)

// A cause is one reason for failing, and the attempts that had it.
type cause struct {
	text  string
	stage verbs.Stage // empty if the attempts have none in common
	names []string
}

// Error gives each cause once, the most informative first, followed by the attempts that
// had it. It leaves out providers that have no device, unless there are no others.
func (e AttemptsError) Error() string {
	attempts := e.worthMentioning()
	var causes []cause
	for _, a := range attempts {
		next := causeOf(a.Err, rankOf(a.Err) < rankOf(attempts[0].Err))
		i := slices.IndexFunc(causes, next.repeats)
		if i < 0 {
			i = len(causes)
			causes = append(causes, next)
		}
		if causes[i].stage != next.stage {
			causes[i].stage = ""
		}
		if name := e.name(a); !slices.Contains(causes[i].names, name) {
			causes[i].names = append(causes[i].names, name)
		}
	}
	texts := make([]string, len(causes))
	for i, c := range causes {
		texts[i] = c.String()
	}
	return abridge(texts, maxCauses, "; ")
}

// withNote adds a remark to the text of a dial's error. err may be nil.
func withNote(err error, note string) error {
	const format = "%w (%s)"
	switch err := err.(type) { //nolint:errorlint // these two are never wrapped, and have to stay so
	case nil, *ContextError:
		return err
	case AttemptsError:
		told := err.worthMentioning()[0]
		i := slices.IndexFunc(err, func(a Attempt) bool { return a.Provider == told.Provider && a.Addr == told.Addr })
		err[i].Err = fmt.Errorf(format, told.Err, note)
		return err
	}
	return fmt.Errorf(format, err, note)
}

// worthMentioning returns the attempts that the text covers, by falling rank.
func (e AttemptsError) worthMentioning() []Attempt {
	attempts := slices.Clone(e)
	for _, saysLittle := range []func(Attempt) bool{
		func(a Attempt) bool { return errors.Is(a.Err, verbs.ErrHostHasNone) },
		func(a Attempt) bool { return rankOf(a.Err) == rankNoDevice },
		// That no device has an address says nothing more, if the host lacks the address.
		func(a Attempt) bool { return rankOf(a.Err) == rankNoDevice && !errors.Is(a.Err, verbs.ErrNoAddress) },
	} {
		if others := slices.DeleteFunc(slices.Clone(attempts), saysLittle); len(others) > 0 {
			attempts = others
		}
	}
	slices.SortStableFunc(attempts, func(a, b Attempt) int { return int(rankOf(b.Err) - rankOf(a.Err)) })
	return attempts
}

// causeOf takes the stage off err. If another attempt's error says more, the details of
// a silence or a closed port are left out too.
func causeOf(err error, outranked bool) cause {
	var c cause
	c.text = fmt.Sprint(err)
	if staged, ok := errors.AsType[*verbs.StageError](err); ok {
		c.stage = staged.Stage
		c.text = strings.TrimPrefix(c.text, string(staged.Stage)+": ")
	}
	switch r, shortage := rankOf(err), verbs.DescriptorShortage(err); {
	case shortage != nil: // it does not matter which call came upon it
		return cause{text: verbs.ExplainShortage(shortage).Error()}
	case outranked && r == rankUnreachable:
		c.text = verbs.ErrUnreachable.Error()
	case outranked && r == rankNoListener:
		c.text = verbs.ErrNoListener.Error()
	}
	return c
}

// punctuation removes what differs between back ends that say the same.
var punctuation = strings.NewReplacer(":", "", "(", "", ")", "")

// repeats reports whether c only repeats earlier, or adds a detail to it.
func (c cause) repeats(earlier cause) bool {
	same := punctuation.Replace(c.text) == punctuation.Replace(earlier.text)
	return same || strings.HasPrefix(c.text, earlier.text+": ")
}

func (c cause) String() string {
	who := abridge(c.names, maxNames, ", ")
	if c.stage != "" {
		who += ": " + string(c.stage)
	}
	return c.text + " [" + who + "]"
}

// name omits the address if all attempts share it, because the enclosing net.OpError
// then shows it.
func (e AttemptsError) name(a Attempt) string {
	if slices.ContainsFunc(e, func(other Attempt) bool { return other.Addr != a.Addr }) {
		return verbs.Name(a.Provider) + " " + a.Addr.String()
	}
	return verbs.Name(a.Provider)
}

// abridge joins at most limit items, and counts the rest.
func abridge(items []string, limit int, separator string) string {
	if len(items) <= limit {
		return strings.Join(items, separator)
	}
	return fmt.Sprintf("%s%sand %d more", strings.Join(items[:limit], separator), separator, len(items)-limit)
}
