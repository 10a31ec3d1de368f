// Package upgrades tests upgrades from end to end, through packages conn and pathsel.
//
// Most tests run in virtual time on two simulated fabrics, of which one stands for the
// network that carries TCP. The lab's test goes through real NAT to rxe.
package upgrades
